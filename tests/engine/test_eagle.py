"""The EAGLE-3 head against a plain torch version, whatever way its KV came to be."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton import LLM
from baton.config.plan import plan_only
from baton.config.schema import ClusterConfig, validate
from baton.errors import SetupError
from baton.protocol.request import Request, Sampling
from baton.runner.settings import DeviceSettings, ParallelSettings, SpeculationSettings
from benchmarks.eagle_head import features_of
from tests.support.drafters import drafted_logits, random_head
from tests.support.in_process import run_engine
from tests.support.requests import EXACT
from tests.support.servers import Server
from tests.support.tiny_model import CONFIG, noise, some_tokens

STEM = some_tokens(32)


def assert_like_plain_torch(deep, folder, prompts, embeddings=None, max_tokens=8, **changes):
    speculation = SpeculationSettings("Eagle3", 3, str(folder), adapts=False)
    seen, engine = drafted_logits(deep, prompts, max_tokens, speculation=speculation, **changes)
    target, head = AutoModelForCausalLM.from_pretrained(deep, dtype=torch.float32).requires_grad_(False), random_head()
    embed = target.model.embed_tokens.weight if embeddings is None else embeddings
    ids = head.d2t + torch.arange(len(head.d2t))
    for real, line, ours in seen:
        states = head.fc(features_of(target, line[: real - 1])[0])
        for end in range(real, len(line) + 1):  # past the real tokens, it reads its own states
            following, logits = head(states, embed[line[1:end]])
            states = torch.cat([states, following[-1:]])
        assert torch.allclose(ours[ids], logits[-1], atol=2e-3) and ours.isfinite().sum() == len(ids)
    return engine


def test_after_chunks_drafts_and_cached_blocks_that_another_token_follows(deep, drafters):
    # The third finds the first's block, then the second's next one. The fourth finds part of a block.
    prompts = [[*STEM, 1] * 2, [*STEM, 2] * 2, [*STEM, 2] * 2 + [3], [*STEM[:20], 4]]
    engine = assert_like_plain_torch(deep, drafters["Eagle3"], prompts, max_num_tokens=13)
    assert engine.prompt_tokens_computed == 66 + 34 + 1 + 1 and engine.accepted_draft_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"parallel": ParallelSettings(2, 2)}, {"device": DeviceSettings(0, graph_sizes=(4,))}]
)
def test_on_several_ranks_and_on_the_triton_kernels(deep, drafters, changes):
    prompt, tokens = (STEM * 5, 8) if "parallel" in changes else (STEM[:5], 4)
    assert_like_plain_torch(
        deep, drafters["Eagle3"], [prompt], max_tokens=tokens, max_seq_len=len(prompt) + tokens, **changes
    )


def test_the_other_published_spelling_with_embeddings_of_its_own(deep, tmp_path, caplog):
    tensors = load_file(file := random_head().save(tmp_path) / "model.safetensors")
    own = noise(CONFIG["vocab_size"], CONFIG["hidden_size"])
    renamed = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    renamed["fc.bias"] = torch.zeros(CONFIG["hidden_size"])
    torch.save(
        {**renamed, "embed_tokens.weight": own, "t2d": torch.ones(3, dtype=torch.bool)}, tmp_path / "pytorch_model.bin"
    )
    file.unlink()
    assert_like_plain_torch(deep, tmp_path, [STEM], own)
    assert "unknown tensors (fc.bias)" in caplog.text


def test_a_handoff_brings_all_that_the_head_needs(deep, drafters, tmp_path):
    """The same drafts are accepted as on one worker, and the generation worker prefills nothing."""
    prompts = [some_tokens(length, length) for length in (16, 17, 32, 70)]
    rounds = [[Request(str(at), prompt, Sampling(60, 1.5, ignore_eos=True))] for at, prompt in enumerate(prompts)]
    found, engine = run_engine(
        deep, rounds, speculation=SpeculationSettings("Eagle3", 3, drafters["Eagle3"], adapts=False)
    )
    head = {"decoding_type": "Eagle", "speculative_model_dir": drafters["Eagle3"], "adaptive_draft_len": False}
    settings = {"generation_servers": {"speculative_config": head}, "cache_transceiver_config": {"backend": "zmq"}}
    with Server.cluster(tmp_path, deep, disable_overlap_scheduler=True, **settings) as server:
        for at, prompt in enumerate(prompts):
            answer = server.ready().complete(
                **EXACT, prompt=prompt, max_tokens=60, temperature=1.5, seed=0, ignore_eos=True
            )
            assert answer["choices"][0]["token_ids"] == [token.id for token in found[str(at)]]
        (worker,) = server.workers("generation")
        assert (worker["draft_tokens"], worker["accepted_draft_tokens"]) == (
            engine.draft_tokens,
            engine.accepted_draft_tokens,
        )
        assert worker["prompt_tokens_computed"] == 0 and engine.accepted_draft_tokens > 20


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_size": 48}, "its hidden_size is 48, not 72"),
        ({"draft_vocab_size": None}, "is not an EAGLE-3 head's"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 5]}}, r"only \[2, 3, 4\] is supported"),
        ({"draft_vocab_size": 99}, r"lm_head.weight .* config.json implies \(99, 72\)"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(deep, tmp_path, changes, named):
    (random_head().save(tmp_path) / "config.json").write_text(json.dumps({**random_head().config, **changes}))
    with pytest.raises(SetupError, match=named):
        LLM(deep, speculative_config={"decoding_type": "Eagle3", "speculative_model": str(tmp_path)})


def test_which_context_workers_get_a_drafter(deep, drafters):
    def planned(kind, **keys):
        section = {"decoding_type": kind, "speculative_model": drafters[kind]}
        config = validate(ClusterConfig, {"model": str(deep), "speculative_config": section, **keys}, "", set())
        return [bool(worker.settings.engine.speculation) for worker in plan_only(config, set())[0].launched]

    assert planned("DraftTarget") == [False, True]
    assert planned("DraftTarget", lend_idle_workers=True) == planned("Eagle3") == [True, True]
    with pytest.raises(SetupError, match="context_servers must have the Eagle3 head"):
        planned("Eagle3", context_servers={"speculative_config": None})
