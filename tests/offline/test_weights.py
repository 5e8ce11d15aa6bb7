"""`LLM.update_weights` and adapters in the Python API."""

import gc
import threading

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton import LLM, RequestError, SamplingParams, SetupError
from baton.kernels.cpu import jit
from tests.support.adapters import save_with_peft, write_lora
from tests.support.drafters import DEEP
from tests.support.families import write_family
from tests.support.tiny_model import REAL_MODEL, some_tokens, write_tiny_model

PROMPT = some_tokens(70)


def answer(llm, **changes):
    (result,) = llm.generate(PROMPT, SamplingParams(max_tokens=20, seed=1, logprobs=2, ignore_eos=True, **changes))
    assert not result.error
    return result.outputs


def answer_of(folder, **keys):
    with LLM(folder, **keys) as llm:
        return answer(llm)


def test_a_path_or_named_tensors_give_the_bits_of_a_fresh_start_and_compile_nothing(tiny, tmp_path):
    other = write_tiny_model(tmp_path / "other", seed=1, shards=2)
    theirs = AutoModelForCausalLM.from_pretrained(other, dtype=torch.float32)
    with LLM(tiny) as llm:
        first, compiled = answer(llm), jit.callback.cache_info().misses
        fingerprint = llm.update_weights(other)
        assert answer(llm) == answer_of(other) != first
        assert llm.update_weights(load_file(tiny / "model.safetensors")) != fingerprint and answer(llm) == first
        for named in (list(theirs.named_parameters())[:5], list(theirs.named_parameters())[5:]):
            assert answer(llm) != answer_of(other)
            last = llm.update_weights(iter(named))
        assert last == fingerprint and answer(llm) == answer_of(other)
        assert jit.callback.cache_info().misses == compiled


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5", "granitemoe"])
def test_the_state_dict_of_a_family_whose_files_name_tensors_otherwise(tmp_path, name):
    model = write_family(tmp_path / "model", name)
    theirs = AutoModelForCausalLM.from_pretrained(model)
    for weight in theirs.parameters():
        weight.data *= 1.25
    theirs.save_pretrained(tmp_path / "saved")
    with LLM(model) as llm:
        first = answer(llm)
        llm.update_weights(theirs.state_dict())
        assert answer(llm) == answer_of(tmp_path / "saved", tokenizer=model) != first


def test_a_tied_head_must_equal_its_embeddings(tmp_path):
    model = write_tiny_model(tmp_path, tie_word_embeddings=True)
    table = load_file(model / "model.safetensors")[name := "model.embed_tokens.weight"]
    with LLM(model) as llm:
        assert llm.update_weights({name: table, "lm_head.weight": table}) == llm.update_weights(model)
        with pytest.raises(RequestError, match="it is tied to"):
            llm.update_weights({name: table, "lm_head.weight": 2 * table})


def test_bad_tensors_change_nothing(tiny):
    name, causes = "model.norm.weight", {}
    causes["no tensor 'model.nrom.weight'"] = {"model.nrom.weight": torch.ones(72), name: torch.ones(72)}
    causes["has shape"], causes["not finite"] = {name: torch.ones(71)}, {name: torch.full([72], torch.nan)}
    causes["names with their tensors"], causes["is not a folder"] = {name: [1.0]}, tiny / "absent"
    causes["at most 32 bits"] = {name: torch.ones(72).double()}
    with LLM(tiny) as llm:
        first = answer(llm)
        for cause, weights in causes.items():
            with pytest.raises(RequestError, match=cause):
                llm.update_weights(weights)
        assert answer(llm) == first


@pytest.mark.parametrize("abort", [False, True])
def test_an_open_stream_ends_on_its_own_weights_or_is_aborted(tiny, tmp_path, abort):
    other, may_go_on = write_tiny_model(tmp_path, seed=1), threading.Event()
    params = SamplingParams(max_tokens=20, seed=1, logprobs=2, ignore_eos=True)

    def gate(request_id, logits, tokens):
        assert len(tokens) < len(PROMPT) + 3 or may_go_on.wait(240)

    with LLM(tiny) as llm:
        first, opened = answer(llm), llm.stream(PROMPT, params.model_copy(update={"logits_processors": [gate]}))
        next(opened)
        llm.update_weights(other, abort=abort)
        later = llm.stream(PROMPT, params)
        may_go_on.set()
        assert later.result().outputs == answer_of(other)
        assert "aborted" in opened.result().error if abort else opened.result().outputs == first


@pytest.mark.parametrize("drafter", ["DraftTarget", "Eagle3"])
def test_drafts_change_nothing_under_an_adapter_and_new_weights(deep, drafters, tmp_path, drafter):
    other, keys = (
        write_tiny_model(tmp_path / "other", seed=1, **DEEP),
        {"lora_modules": {"a": write_lora(deep, tmp_path)}},
    )
    drafts = {"decoding_type": drafter, "speculative_model": drafters[drafter], "adaptive_draft_len": False}
    with LLM(other, **keys) as plain, LLM(deep, speculative_config=drafts, **keys) as llm:
        answer(llm, lora="a")
        llm.update_weights(other)
        assert answer(llm, lora="a") == answer(plain, lora="a") != answer(llm) == answer(plain)


def test_adapters_come_and_go_by_name(tiny, tmp_path):
    folders = [write_lora(tiny, tmp_path / str(seed), seed, 2 + seed) for seed in range(3)]
    with LLM(tiny, lora_config={"lora_dir": folders, "max_loras": 2}) as llm:
        alone = [answer(llm, lora=name) for name in ("0", "1", "2", None)]
        mixed = [
            SamplingParams(max_tokens=20, seed=1, logprobs=2, ignore_eos=True, lora=n) for n in ("0", "1", "2", None)
        ]
        assert [result.outputs for result in llm.generate([PROMPT] * 8, mixed * 2)] == alone * 2
        assert len(set(map(str, alone))) == 4
        llm.load_lora("0", folders[2])
        assert answer(llm, lora="0") == alone[2]
        llm.unload_lora("0")
        assert "no LoRA adapter is named '0'; loaded: 1, 2" in llm.generate(PROMPT, mixed[0])[0].error
    with LLM(tiny) as llm, pytest.raises(SetupError, match="enable_lora"):
        llm.load_lora("a", folders[0])


@pytest.mark.slow
def test_a_real_models_adapter_gives_the_tokens_of_peft_and_swaps_leak_no_memory(real, tmp_path):
    theirs = save_with_peft(real, tmp_path, r=16, lora_alpha=4, rank_pattern={"v_proj": 4})
    with LLM(REAL_MODEL, lora_modules={"tuned": tmp_path}, dtype="float32") as llm:
        params = SamplingParams(max_tokens=16, temperature=0, logprobs=0)
        base, tuned = llm.generate(
            ["The capital of France is"] * 2, [params, params.model_copy(update={"lora": "tuned"})]
        )
        ids, (output,) = tuned.prompt_token_ids, tuned.outputs
        with torch.no_grad():
            expected = theirs(torch.tensor([ids + output.token_ids])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
        assert expected.argmax(1).tolist() == output.token_ids != base.outputs[0].token_ids
        torch.testing.assert_close(torch.tensor(output.logprobs), expected.amax(1), atol=1e-3, rtol=0)

        gc.disable()  # as a worker's first objects are out of its reach
        try:
            sizes = []
            for step in range(3):
                llm.update_weights({"model.norm.weight": torch.full([576], step + 1.0)})
                answer(llm)
                sizes.append(psutil.Process().memory_info().rss)
        finally:
            gc.enable()
        assert sizes[2] - sizes[0] < 270 << 20  # half of one copy
