"""Draft heads: small models that guess tokens from the hidden states of the served one."""
