from baton.gpu_check.engines import LLAMA_8B, TINY, Driven, RandomWeights, load, settings_for, some_tokens

__all__ = ["LLAMA_8B", "TINY", "Driven", "RandomWeights", "load", "settings_for", "some_tokens"]
