"""A tiny model that is deep enough for EAGLE-3, and a drafter of each kind for it."""

import torch

from baton.protocol.request import Request, Sampling
from benchmarks.eagle_head import Head
from tests.support.in_process import run_engine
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


def _real_tokens(runner, req_state):
    (sequence,) = [sequence for owner, sequence in runner._batch._running.values() if owner is req_state]
    return len(sequence.tokens)


def drafted_logits(model, prompts, max_tokens, **changes):
    """Runs the prompts in turn. Returns each guess's count of real tokens, tokens and logits, and the engine."""
    seen = []

    def spy(runner):
        draw = runner.speculator.drafter._sample

        def noting(lines, logits):
            seen.extend(
                (_real_tokens(runner, req_state), list(line.tokens), row.cpu().clone())
                for (req_state, line), row in zip(lines, logits, strict=True)
            )
            return draw(lines, logits)

        runner.speculator.drafter._sample = noting

    rounds = [
        [Request(str(at), prompt, Sampling(max_tokens, 2.0, ignore_eos=True))] for at, prompt in enumerate(prompts)
    ]
    _, engine = run_engine(model, rounds, 1, spy, dtype="float32", tokens_per_block=16, **changes)
    assert any(len(line) > real for real, line, _ in seen)
    return seen, engine
