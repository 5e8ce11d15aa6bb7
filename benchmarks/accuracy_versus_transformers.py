"""Answers the samples of a finished `baton eval` run with `transformers`, and prints both scores.

The prompts and the scoring are the harness's own, but `transformers` applies the chat template and tokenizes.
Tasks with a schema are left out, since it has no guided decoding.
"""

import argparse
import json
import warnings
from pathlib import Path

import torch
import transformers

from baton.evals.accuracy import scoring
from baton.evals.accuracy.evaluator import TOP_LOGPROBS, WINDOW_TOKENS, windows
from baton.evals.accuracy.journal import SAMPLES_FILE, read_records
from baton.evals.accuracy.samples import Cloze, Document, Lettered, Written
from baton.evals.accuracy.tasks import load_tasks, sampled
from baton.evals.accuracy.verdicts import score
from baton.evals.output import RESULTS_FILE, progress, table
from baton.models.locate import locate_model


class Peer:
    def __init__(self, folder, dtype, uses_chat):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._uses_chat = uses_chat
        self._cache, self._cached = None, []

    def marks(self, sample, draft):
        match sample:
            case Written():
                return scoring.mark_written(sample, self._write(sample, draft))
            case Lettered():
                best = self._logprobs(self._encode(sample.prompt), 1)[0].topk(TOP_LOGPROBS)
                names = [self._tokenizer.decode([token]) for token in best.indices.tolist()]
                return scoring.mark_lettered(sample, dict(zip(names, best.values.tolist(), strict=True)))
            case Cloze():
                start = len(self._encode(sample.prompt))
                wholes = [self._encode(sample.prompt, choice) for choice in sample.choices]
                return scoring.mark_cloze(sample, [sum(self._scores(whole, start)) for whole in wholes])
            case Document():
                parts = windows(self._tokenizer.encode(sample.text), WINDOW_TOKENS)
                return scoring.mark_document(sample.text, [each for part in parts for each in self._scores(part, 1)])

    def _write(self, sample, draft):
        """Plain greedy decoding. Baton's tokens only save time: one pass checks how far it would have chosen them."""
        prompt, stops = self._encode(sample.prompt), sample.sampling.get("stop", [])
        written = []
        for choice, guess in zip(
            self._logprobs(prompt + draft, len(draft) + 1).argmax(-1), [*draft, None], strict=True
        ):
            written.append(int(choice))
            if written[-1] != guess or len(written) == len(draft):
                break
        while True:
            text = self._tokenizer.decode(written, skip_special_tokens=True)
            if found := [text.index(stop) for stop in stops if stop in text]:
                return text[: min(found)]
            if written[-1] == self._tokenizer.eos_token_id or len(written) >= sample.sampling["max_tokens"]:
                return text
            written.append(int(self._logprobs(prompt + written, 1).argmax()))

    def _encode(self, prompt, choice=""):
        if self._uses_chat or prompt.conversation:
            text = self._tokenizer.apply_chat_template(prompt.as_messages(), tokenize=False, add_generation_prompt=True)
            return self._tokenizer.encode(text + choice, add_special_tokens=False)
        return self._tokenizer.encode(prompt.as_text() + (choice and f" {choice}"))

    def _scores(self, tokens, start):
        wanted = tokens[start:]
        return self._logprobs(tokens[:-1], len(wanted))[range(len(wanted)), wanted].tolist()

    @torch.inference_mode()
    def _logprobs(self, tokens, rows):
        """After each of the last `rows` tokens. What the previous call computed of them is reused."""
        kept = 0
        while kept < min(len(self._cached), len(tokens) - rows) and self._cached[kept] == tokens[kept]:
            kept += 1
        if not kept:
            self._cache = None
        elif kept < len(self._cached):
            self._cache.crop(kept - len(self._cached))
        output = self._model(torch.tensor([tokens[kept:]]), past_key_values=self._cache, logits_to_keep=rows)
        self._cache, self._cached = output.past_key_values, tokens
        return output.logits[0].float().log_softmax(-1)


def is_comparable(sample):
    return not isinstance(sample, Written) or (sample.schema is None and not sample.sampling.get("temperature"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run's --out folder")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--limit", type=int, help="compare only this many of each task's samples")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)
    results = json.loads((args.run / RESULTS_FILE).read_text())
    settings, baseline = results["settings"], results["verdicts"][0]
    records = {
        (record.task, record.sample): record
        for record in read_records(args.run / SAMPLES_FILE)
        if record.target == baseline["target"] and not record.error
    }
    peer = Peer(locate_model(baseline["model"]), args.dtype, settings["chat"])
    rows = [["task", "metric", "n", "Baton", "transformers", "same mark"]]
    for task in load_tasks(settings["tasks"], args.data_dir, settings["limit"], settings["seed"]):
        chosen = sampled(task, args.limit, settings["seed"]).samples
        ours = [records[task.name, name] for name, sample in chosen.items() if is_comparable(sample)]
        theirs = []
        with progress(task.name, len(ours), "sample") as bar:
            for record in ours:
                marks = peer.marks(chosen[record.sample], record.replies[0].token_ids)
                theirs.append(type(record)(record.version, "transformers", task.name, record.sample, "", "", marks))
                bar.update()
        for metric in task.metrics:
            if found := score(metric, ours):
                pairs = [
                    (a.marks[metric], b.marks[metric]) for a, b in zip(ours, theirs, strict=True) if metric in a.marks
                ]
                same = str(sum(one == other for one, other in pairs)) if pairs else "-"
                values = [f"{each.value:.2f}" for each in (found, score(metric, theirs))]
                rows.append([task.name, metric, str(found.samples), *values, same])
    print(table(rows, numeric=range(2, 6)))


if __name__ == "__main__":
    main()
