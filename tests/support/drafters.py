"""A tiny model that is deep enough for EAGLE-3, and a drafter of each kind for it."""

import torch

from benchmarks.eagle_head import Head
from tests.support.tiny_model import CONFIG, NUM_TOKENS, noise, write_tiny_model

DEEP = {"num_hidden_layers": 7}
DRAFTERS = ["NGram", "DraftTarget", "Eagle3"]


def random_head():
    """Returns an EAGLE-3 head whose attention heads differ from its target's, and which lacks every ninth token."""
    keys = {**CONFIG, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 50}
    head = Head(keys, torch.tensor([token for token in range(NUM_TOKENS) if token % 9 != 4])).requires_grad_(False)
    for seed, (name, weight) in enumerate(head.named_parameters()):
        weight.copy_((noise(*weight.shape, seed=seed) / 4 + ("norm" in name)).bfloat16())
    return head


def write_drafters(folder):
    """Writes a drafter of each kind, and returns their folders by kind."""
    small = write_tiny_model(folder / "small", seed=1, num_hidden_layers=1, hidden_size=32, vocab_size=NUM_TOKENS)
    return {"NGram": "", "DraftTarget": str(small), "Eagle3": str(random_head().save(folder / "head"))}
