"""The layers that model families are made of. Only `rotary` imports torch: layers reach it through the loader."""
