"""Makes a GGUF file look like a checkpoint's folder, which is all that the rest of Baton knows. It loads no torch."""
