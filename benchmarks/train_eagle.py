"""Trains a small EAGLE-3 head on a model's own answers, in the published format.

It takes minutes on a CPU, so it sees a thousandth of the text that published heads do. It uses none of the prompts
that `benchmarks.speculation` measures with.
"""

import argparse
import random
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from baton import LLM, SamplingParams
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from benchmarks.eagle_head import Head, features_of
from benchmarks.speculation import HELD_OUT, read_questions
from tests.support.tiny_model import REAL_MODEL

LONGEST_PROMPT_CHARS = 600


def own_answers(args):
    """Returns the tokens of each prompt together with its answer."""
    prompts = [text for texts in read_questions(args.prompts).values() for text in texts[HELD_OUT:]]
    prompts = [text for text in prompts if len(text) < LONGEST_PROMPT_CHARS]
    random.Random(0).shuffle(prompts)
    with LLM(args.model) as llm:
        chats = [[{"role": "user", "content": text}] for text in prompts[: args.samples]]
        results = llm.generate(chats, SamplingParams(max_tokens=args.max_tokens, temperature=0))
    return [result.prompt_token_ids + result.outputs[0].token_ids for result in results]


def new_head(config, target, target_ids):
    keys = {
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "vocab_size": config.vocab_size,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope.theta,
    }
    head = Head(keys, target_ids)
    head.lm_head.weight.data = target.lm_head.weight[target_ids].clone()
    return head


def train(head, target, samples, epochs):
    """Fits the head to the target: one step ahead from real features, and two from the head's own states."""
    embed = target.model.embed_tokens.weight
    teacher = target.lm_head.weight[head.d2t + torch.arange(len(head.d2t))]
    # The three layers differ in size by orders of magnitude. The scale is folded into `fc` afterwards.
    scale = 1 / torch.cat([features[1:] for _, features, _ in samples[:32]]).pow(2).mean(0).sqrt()
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, epochs * len(samples), pct_start=0.1)
    for _ in (bar := tqdm(range(epochs), "training")):
        for tokens, features, last in random.sample(samples, len(samples)):
            states, loss, wanted = head.fc(features * scale), 0, (last @ teacher.T).softmax(1)
            for ahead, weight in ((1, 1.0), (2, 0.6)):
                states, logits = head(states[:-1], embed[tokens[ahead:]])
                loss = loss + weight * F.cross_entropy(logits, wanted[ahead:])
            loss.backward()
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        bar.set_postfix(loss=loss.item())
    head.fc.weight.data *= scale


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", required=True, type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--max_tokens", type=int, default=128)
    parser.add_argument("--draft_vocab_size", type=int, default=4096)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    torch.manual_seed(0), random.seed(0)
    folder, texts = locate_model(args.model), own_answers(args)
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    samples = [(torch.tensor(tokens), *features_of(target, tokens)) for tokens in tqdm(texts, "features")]
    commonest = Counter(token for tokens in texts for token in tokens).most_common(args.draft_vocab_size)
    head = new_head(read_model_config(folder), target, torch.tensor(sorted(token for token, _ in commonest)))
    train(head, target, samples, args.epochs)
    print(f"{sum(map(len, texts)):,} tokens; the head is in {head.save(args.out)}")


if __name__ == "__main__":
    main()
