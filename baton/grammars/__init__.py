"""Guided decoding: grammars, the back ends that enforce them, and the validation of finished answers."""
