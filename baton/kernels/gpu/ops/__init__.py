"""The GPU's operations, as launches. They read nothing back from the card, so a CUDA graph can capture them."""
