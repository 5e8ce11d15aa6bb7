"""Model families, the layers that they are made of, and their checkpoints."""
