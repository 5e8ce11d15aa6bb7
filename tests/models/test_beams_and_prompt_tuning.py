"""Correctness against `transformers` and `peft`, on tiny fp32 models."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from baton import LLM, SamplingParams, SetupError
from tests.support.requests import as_base64, cached_tokens, guided_by
from tests.support.tiny_model import (
    CONFIG,
    EOS,
    FAMILIES,
    NUM_TOKENS,
    noise,
    some_tokens,
    write_adapter,
    write_tiny_model,
)

WIDTH, VIRTUAL = CONFIG["hidden_size"], CONFIG["vocab_size"]
STOPS = [EOS, *range(0, 256, 23)]  # so many that beams end at all lengths


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("fp32"), dtype="float32", vocab_size=NUM_TOKENS)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS, "pad_token_id": EOS}))
    with LLM(folder, kv_cache_config={"tokens_per_block": 16}) as llm:
        yield llm, AutoModelForCausalLM.from_pretrained(folder)


def until_stop(tokens):
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in STOPS), None)]


@pytest.mark.parametrize(
    ("width", "n", "penalty"), [(2, 1, 1.0), (4, 4, 1.0), (4, 2, 0.0), (5, 3, 2.0), (3, 3, -0.5), (8, 8, 0.9)]
)
@pytest.mark.parametrize("bias", [0, 1.5])
def test_beams_equal_transformers(pair, width, n, penalty, bias):
    (llm, model), prompts, endings = pair, [some_tokens(5 + 9 * seed, seed) for seed in range(4)], set()
    shift = bias * noise(NUM_TOKENS)
    options = {"n": n, "best_of": width, "length_penalty": penalty, "logits_processors": [lambda _, x, __: x + shift]}
    results = llm.generate(prompts, SamplingParams(max_tokens=20, use_beam_search=True, **options))
    for prompt, result in zip(prompts, results, strict=True):
        theirs = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            max_new_tokens=20,
            num_beams=width,
            num_return_sequences=n,
            length_penalty=penalty,
            logits_processor=[lambda _, scores: scores + shift],
        )
        assert [o.token_ids for o in result.outputs] == [until_stop(row[len(prompt) :].tolist()) for row in theirs]
        endings |= {output.finish_reason for output in result.outputs}
    assert ("length" if penalty > 1 else "stop") in endings


def test_beams_keep_to_a_grammar_and_say_when_it_has_too_few_answers(llm):
    options = {"use_beam_search": True, "response_format": guided_by({"enum": [1, 2, 3]})}
    (result,) = llm.generate("x", SamplingParams(n=3, **options))
    assert sorted((output.text, output.finish_reason) for output in result.outputs) == [
        (text, "stop") for text in "123"
    ]
    assert "found 3 answer(s)" in llm.generate("x", SamplingParams(n=4, **options))[0].error


def test_context_and_generation_logits_equal_transformers(pair):
    (llm, model), prompt = pair, some_tokens(300)
    wishes = {"return_context_logits": True, "return_generation_logits": True, "prompt_logprobs": 2}
    llm.generate(prompt)
    (result,) = llm.generate(prompt, SamplingParams(max_tokens=5, ignore_eos=True, **wishes))
    (output,) = result.outputs
    with torch.inference_mode():
        theirs = model(torch.tensor([prompt + output.token_ids[:-1]])).logits[0]
    torch.testing.assert_close(result.context_logits, theirs[:300], atol=2e-4, rtol=0)
    torch.testing.assert_close(output.generation_logits, theirs[299:], atol=2e-4, rtol=0)
    own = [entry[token] for entry, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
    assert own == pytest.approx(theirs.log_softmax(1)[range(299), prompt[1:]].tolist(), abs=2e-4)
    assert result.cached_tokens == 0


@pytest.mark.parametrize("changes", [{}, FAMILIES["gemma3"]], ids=["llama", "gemma3"])
def test_an_adapter_equals_peft(tmp_path, changes):
    folder, prompt = write_tiny_model(tmp_path / "model", dtype="float32", **changes), some_tokens(40)
    torch.manual_seed(0)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=11)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    with LLM(folder, prompt_adapters={"Mine": tmp_path / "adapter"}, max_num_tokens=8) as llm:
        (result,) = llm.generate(prompt, SamplingParams(prompt_adapter="mine", return_context_logits=True))
    with torch.inference_mode():
        torch.testing.assert_close(result.context_logits, tuned(torch.tensor([prompt])).logits[0], atol=2e-4, rtol=0)


def test_a_table_of_real_embeddings_gives_the_real_tokens_bits(llm, tiny):
    embeddings = AutoModelForCausalLM.from_pretrained(tiny).get_input_embeddings().weight
    common = {"seed": 1, "logprobs": 2}
    results = llm.generate(
        [[9, 30, 20, 5], [9, VIRTUAL + 1, VIRTUAL, 5], [20, 5], [9, VIRTUAL + 1, VIRTUAL, 5]],
        [
            SamplingParams(**common),
            SamplingParams(**common, prompt_embedding_table=embeddings[[20, 30]]),
            SamplingParams(**common, prompt_embedding_table=embeddings[[9, 30]].detach().float().numpy()),
            SamplingParams(**common, prompt_embedding_table=embeddings[[21, 30]]),
        ],
    )
    assert results[0].outputs == results[1].outputs == results[2].outputs != results[3].outputs


def test_http_and_python_agree_and_the_cache_goes_by_the_tables_content(llm, split):
    table, other = noise(40, WIDTH, seed=5).bfloat16(), noise(40, WIDTH, seed=5).bfloat16()
    other[39, 0] += 1
    ask = {"prompt": "abc", "seed": 1, "logprobs": 0}
    answers = [split.complete(**ask, prompt_embedding_table=as_base64(t)) for t in (table, table.float(), other)]
    assert list(map(cached_tokens, answers)) == [0, 41, 0]
    (result,) = llm.generate("abc", SamplingParams(seed=1, logprobs=0, prompt_embedding_table=table))
    assert result.outputs[0].logprobs == answers[0]["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    ("table", "named"),
    [
        (torch.zeros(2, WIDTH + 1), f"shape [rows, {WIDTH}], not [2, {WIDTH + 1}]"),
        (torch.zeros(WIDTH), "shape"),
        (torch.zeros(0, WIDTH), "shape"),
        (torch.zeros(2, WIDTH, dtype=torch.int32), "bf16, fp16 or fp32"),
        (torch.zeros(2, WIDTH).double(), "bf16, fp16 or fp32"),
        (torch.tensor([[0.0], [torch.nan]]).repeat(1, WIDTH), "row 1 of the prompt table"),
        (torch.full((1, WIDTH), torch.inf).bfloat16(), "not finite"),
    ],
)
def test_a_bad_table_is_refused(llm, split, table, named):
    assert named in llm.generate("x", SamplingParams(prompt_embedding_table=table))[0].error
    status, text = split.http("/v1/completions", {"prompt": "x", "prompt_embedding_table": as_base64(table)})
    assert status == 400 and named in json.loads(text)["error"]["message"]


def test_a_request_gets_its_share_of_the_batchs_rows(tiny, tmp_path):
    limits = {"max_prompt_embedding_table_size": 35, "max_batch_size": 8}
    with LLM(tiny, **limits) as llm:
        fits, too_many = llm.generate(
            ["x", "x"], [SamplingParams(prompt_embedding_table=noise(n, WIDTH)) for n in (4, 5)]
        )
    assert fits.error is None and "has 5 rows, and a request may have 4" in too_many.error
    for kind, named in [("PROMPT_TUNING", "has 5 rows, and a request may have 4"), ("LORA", "of type 'LORA'")]:
        with pytest.raises(SetupError, match=named):
            LLM(tiny, prompt_adapters={"a": write_adapter(tmp_path, noise(5, WIDTH), kind)}, **limits)
