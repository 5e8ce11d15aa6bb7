"""Vision towers: the transformer that all of them share, and a file for each family's."""
