"""`baton eval` against running servers."""

import json
import math

import pytest
import torch
import transformers

from tests.evals.harness import run, write_jsonl
from tests.evals.public_sets import ALL_TASKS, write_sets


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_a_split_is_identical_on_every_task(plain, split, tmp_path, flags):
    targets = ["--url", f"plain={plain.url}", "--url", f"split={split.url}/v1/"]
    data = ["--tasks", f"{ALL_TASKS},smoke", "--data-dir", write_sets(tmp_path / "data")]
    ran = run("eval", tmp_path / "out", *targets, *data, *flags)
    assert ran.code == 0 and ran.printed.endswith("PASSED\n"), ran.printed
    assert ran.printed.count("100% identical") == 8 and "not comparable with published" in ran.printed
    assert all(each["exact"]["is_required"] for each in ran.results["verdicts"] if each["target"] == "split")
    assert ran.verdict("split", "json_mode/xgrammar")["scores"]["schema_valid"]["samples"] == 1
    assert len(ran.samples) == sum(each["samples"] for each in ran.results["verdicts"]) == 2 * 28
    assert (ran.folder / "accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_says_which_rows_and_keys_it_passed_over(plain, tmp_path):
    rows = [{"prompt": "a", "answer": "b", "max_tokens": 1}, {"prompt": "c", "anwser": "d", "max_tokens": 1}]
    ran = run("eval", tmp_path / "out", "--url", plain.url, "--tasks", write_jsonl(tmp_path / "own.jsonl", rows))
    assert "1 of 2 samples have a score" in ran.printed and "have no effect: anwser" in ran.printed
    assert ran.code == 0 and "Nothing was compared" in ran.printed and "PASSED" not in ran.printed


def test_likelihoods_are_those_of_transformers(tiny, plain, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)

    def logprobs(text):
        ids = torch.tensor(json.loads(plain.http("/tokenize", {"prompt": text})[1])["tokens"])
        return model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].detach()

    rows = []
    for n in range(12):
        context, choices = f"Grüße {n}:", [f"é{n}", f"{n}ö", "ü" + "x" * n]
        totals = [logprobs(f"{context} {each}")[len(logprobs(context)) :].sum() / len(each) for each in choices]
        rows.append({"prompt": context, "choices": choices, "answer": int(torch.stack(totals).argmax())})
    tasks = f"wikitext,{write_jsonl(tmp_path / 'own.jsonl', rows)}"
    ran = run("eval", tmp_path / "out", "--url", f"p={plain.url}", "--tasks", tasks, "--data_dir", write_sets(tmp_path))
    assert len({row["answer"] for row in rows}) > 1 and ran.verdict("p", "own")["scores"]["accuracy"]["value"] == 100
    articles = [" = Oar = \n It rows . \n = = Use = = \n Pull . \n", " = Keel = \n It is below . \n"]
    expected = math.exp(-torch.cat([logprobs(text) for text in articles]).mean())
    assert ran.verdict("p", "wikitext")["scores"]["perplexity"]["value"] == pytest.approx(expected, rel=0.02)


def test_a_resumed_run_asks_again_for_what_other_weights_answered(plain, tmp_path):
    task = write_jsonl(tmp_path / "task.jsonl", [{"prompt": text, "max_tokens": 2} for text in "abc"])
    flags = "--url", plain.url, "--tasks", task
    stale, kept, _ = run("eval", tmp_path, *flags).samples
    stale["replies"][0]["fingerprint"] = "earlier weights"
    write_jsonl(tmp_path / "samples.jsonl", [stale, kept])
    again = [sample["sample"] for sample in run("eval", tmp_path, *flags, "--resume").samples[2:]]
    assert len(again) == 2 and again[1] == stale["sample"] and kept["sample"] not in again
