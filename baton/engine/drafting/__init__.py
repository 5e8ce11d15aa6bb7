"""Speculative decoding. A draft is accepted only where it equals the real draw, so it changes no answer."""
