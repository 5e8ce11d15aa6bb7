"""Drafts from a checkpoint's own prediction layer: its logits, how often they are right, and the handoff."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton import LLM
from baton.errors import SetupError
from baton.models.locate import locate_model
from baton.protocol.request import Request, Sampling
from baton.runner.settings import ParallelSettings, SpeculationSettings
from tests.engine.test_invariance import by_choice, each_alone, family_requests
from tests.models.quantized.write_gguf import BF16, BF16_SOURCES
from tests.support.drafters import drafted_logits
from tests.support.families import keys_of, rewrite, write_family
from tests.support.in_process import run_engine
from tests.support.prediction import PREDICTING, guessing_well, names_of, write_deeper, write_predicting
from tests.support.requests import EXACT, PERSON, guided_by, schema_spec
from tests.support.servers import Server
from tests.support.tiny_model import some_tokens

MTP = SpeculationSettings("MTP", 3, adapts=False)
STEM = some_tokens(32)


class PlainMtp:
    """Equations 21 to 23 of DeepSeek-V3's report, around a Transformer block that `transformers` runs."""

    def __init__(self, folder, deeper, keys):
        self._model, self._block = (AutoModelForCausalLM.from_pretrained(each).model for each in (folder, deeper))
        self._block.layers, self._block.norm = self._block.layers[-1:], torch.nn.Identity()
        if "layer_types" in keys:
            self._block.config.layer_types = ["full_attention"]
        tensors, (prefix, names) = load_file(folder / "model.safetensors"), names_of(keys)
        self._joining, *gains = (tensors[name] for name in names)
        self._gains = [gain + prefix.startswith("mtp") for gain in gains]
        self._head, self._eps = tensors.get("lm_head.weight", self._model.embed_tokens.weight), keys["rms_norm_eps"]

    def _norm(self, which, x):
        return torch.rms_norm(x, x.shape[1:], self._gains[which], self._eps)

    @torch.inference_mode()
    def logits(self, real, line):
        """Past the `real` tokens, the layer reads its own results in place of the model's."""
        states = self._model(torch.tensor([line[: real - 1]])).last_hidden_state[0]
        for end in range(real, len(line) + 1):
            embedded = self._model.embed_tokens(torch.tensor(line[1:end]))
            joined = torch.cat([self._norm(0, embedded), self._norm(1, states)], 1) @ self._joining.T
            result = self._norm(2, self._block(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0])
            states = torch.cat([states, result[-1:]])
        return self._head @ states[-1]


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        *((name, ParallelSettings()) for name in PREDICTING),
        pytest.param("deepseek_v3", ParallelSettings(2, 2, 2, attention_dp=True), marks=pytest.mark.slow),
        pytest.param("qwen3_5", ParallelSettings(2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_logits_are_those_of_a_plain_reference_after_chunks_drafts_and_cache_hits(tmp_path, name, parallel):
    folder, deeper = (
        write(tmp_path / write.__name__, name, dtype="float32") for write in (write_predicting, write_deeper)
    )
    prompts, plain = [[*STEM, 1] * 2, [*STEM, 1, *STEM, 2]], PlainMtp(folder, deeper, keys_of(name))
    seen, engine = drafted_logits(folder, prompts, 5, speculation=MTP, max_num_tokens=13, parallel=parallel)
    assert engine.prompt_tokens_computed <= 66 + 18
    for real, line, ours in seen:
        torch.testing.assert_close(ours, plain.logits(real, line), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in PREDICTING if name != "deepseek_v3"])  # whose converter drops it
def test_a_gguf_file_has_the_same_prediction_layer(tmp_path, name):
    folders = locate_model(str(BF16 / f"{name}.gguf")), BF16_SOURCES[name](tmp_path)
    ours, expected = (drafted_logits(folder, [STEM], 5, speculation=MTP)[0] for folder in folders)
    torch.testing.assert_close([row for *_, row in ours], [row for *_, row in expected], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe", "qwen3_5"])
def test_a_head_that_guesses_well_has_its_drafts_accepted_and_changes_no_bit(tmp_path, name):
    requests = [*family_requests(), replace(family_requests()[0], id="guided", grammar=schema_spec(PERSON))]
    shares = []
    for folder in write_predicting(tmp_path / "random", name), write_good_guesser(tmp_path / "good", name):
        found, engine = run_engine(folder, [requests], 2, speculation=MTP, max_num_tokens=50, num_blocks=2000)
        assert by_choice(found) == each_alone(folder, requests)
        shares.append(engine.accepted_draft_tokens / engine.draft_tokens)
    assert shares[0] < 0.2 < 0.5 < shares[1] < 1


def write_good_guesser(folder, name):
    return guessing_well(write_predicting(folder, name), keys_of(name))


@pytest.mark.parametrize("name", ["deepseek_v3", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_a_handoff_brings_all_that_the_head_needs(tmp_path, name):
    """The same drafts are accepted as on one worker. The keys are those of TensorRT-LLM's DeepSeek example."""
    folder, prompts = write_good_guesser(tmp_path / "model", name), [some_tokens(n, n) for n in (16, 17, 32, 70)]
    grammars = [None, None, None, schema_spec(PERSON)]
    rounds = [
        [Request(str(at), prompt, Sampling(40, 1.5, ignore_eos=not grammar), grammar)]
        for at, (prompt, grammar) in enumerate(zip(prompts, grammars, strict=True))
    ]
    found, engine = run_engine(folder, rounds, speculation=replace(MTP, max_draft_tokens=1))
    head = {"decoding_type": "MTP", "num_nextn_predict_layers": 1, "adaptive_draft_len": False}
    keys = {"speculative_config": head, "context_servers": {"enable_attention_dp": True}, "cuda_graph_config": None}
    with Server.cluster(tmp_path, folder, disable_overlap_scheduler=True, **keys) as server:
        for at, prompt in enumerate(prompts):
            own = {"response_format": guided_by(PERSON)} if grammars[at] else {"ignore_eos": True}
            answer = server.ready().complete(**EXACT, **own, prompt=prompt, max_tokens=40, temperature=1.5, seed=0)
            assert answer["choices"][0]["token_ids"] == [token.id for token in found[str(at)]]
        (worker,) = server.workers("generation")
    assert (worker["draft_tokens"], worker["accepted_draft_tokens"]) == (
        engine.draft_tokens,
        engine.accepted_draft_tokens,
    )
    assert worker["prompt_tokens_computed"] == 0 and engine.accepted_draft_tokens > 0.7 * engine.draft_tokens


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("qwen3_moe", {}, "Qwen3MoeForCausalLM has none"),
        ("deepseek_v3", {"num_nextn_predict_layers": 0}, "config names none"),
        ("qwen3_5", {}, "has no tensor mtp.fc.weight"),
    ],
)
def test_a_model_without_the_layer_is_refused_by_name(tmp_path, name, keys, named):
    with pytest.raises(SetupError, match=named):
        LLM(rewrite(write_family(tmp_path, name), dict, **keys), speculative_config={"decoding_type": "MTP"})
