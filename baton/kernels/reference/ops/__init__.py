"""The definition of each operation. Activations are fp32 tensors with one row for each token of the batch."""
