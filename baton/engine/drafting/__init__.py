"""Speculative decoding. A draft token is accepted only if the target samples the same one, so no answer changes."""
