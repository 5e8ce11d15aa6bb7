"""One file for each model family. Every file here has a `FAMILIES` list, and is found without being listed.

Launchers and the router import these files to read a config, so none may import torch.
"""
