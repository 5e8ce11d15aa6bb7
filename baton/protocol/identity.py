"""The hashes that name weights and the bits that they give."""

import hashlib


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def numerics_id_of(model_id: str, kv_dtype: str, kernel_family: str, numerics_version: int) -> str:
    return short_hash(model_id, kv_dtype, kernel_family, numerics_version)
