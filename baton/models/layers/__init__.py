"""The layers that model families are made of. A layer has no weights until `load_weights`, and imports no torch."""
