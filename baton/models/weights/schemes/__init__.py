"""One module for each way in which safetensors files store a quantized matrix as several tensors.

Each has `unpack(module: StoredModule) -> QuantizedWeight | None`, which is None for a matrix that was left dense.
"""
