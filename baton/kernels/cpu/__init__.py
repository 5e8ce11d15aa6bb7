"""Fixed-order CPU kernels, written in Numba on explicit LLVM vectors."""
