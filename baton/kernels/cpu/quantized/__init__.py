"""Generates the CPU's machine code for each quantized format. `ops/quantized_linear.py` calls it by address."""
