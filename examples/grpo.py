"""Trains SmolLM2-135M with GRPO (Shao et al. 2024) to answer briefly and rightly. A cluster makes the rollouts.

    export BATON_ADMIN_KEY=choose-one
    make serve &
    pip install transformers
    python examples/grpo.py

Each step prints its mean reward and a hash of all rollouts so far. Two runs with one seed print the same hashes, even
if you kill a worker during one.
"""

import argparse
import hashlib
import json
import os
import random
import re
import tempfile
import urllib.request

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, GROUP, MAX_TOKENS, LEARNING_RATE, CLIP = 4, 8, 10, 3e-5, 0.2


def post(url: str, body: dict, key: str) -> dict:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Authorization": f"Bearer {key}"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def question(rng: random.Random) -> tuple[list[dict], int]:
    """Returns a chat, and the number that answers it."""
    name, count = rng.choice(["Tom", "Ann", "Sam", "Eve"]), rng.randint(10, 99)
    things = rng.choice(["cats", "books", "coins", "pens"])
    text = f"{name} has {count} {things}. How many {things}?"
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}], count


def reward(choice: dict, count: int) -> float:
    """Gives half for stating the right number and no other, and the rest for then ending in time."""
    is_right = re.findall(r"\d+", choice["text"]) == [str(count)]
    return 0.0 if not is_right else 1.0 if choice["finish_reason"] == "stop" else 0.5


def group_loss(model: torch.nn.Module, choices: list[dict], rewards: torch.Tensor) -> torch.Tensor:
    """Returns the clipped policy loss of one question's rollouts, each judged against the others."""

    def padded(rows: list[list]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)

    tokens = padded([choice["token_ids"] for choice in choices])
    sampled = padded([choice["logprobs"]["token_logprobs"] for choice in choices])
    is_real = padded([[True] * len(choice["token_ids"]) for choice in choices])
    prompts = torch.tensor([choice["prompt_token_ids"] for choice in choices])
    logits = model(torch.cat([prompts, tokens[:, :-1]], 1), logits_to_keep=tokens.shape[1]).logits
    ratios = (logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0] - sampled).exp()
    advantages = ((rewards - rewards.mean()) / rewards.std())[:, None]
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -((gains * is_real).sum(1) / is_real.sum(1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.disable_progress_bar()
    admin_key, api_key = os.environ["BATON_ADMIN_KEY"], os.environ.get("BATON_API_KEY", "")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    rng, digest = random.Random(args.seed), hashlib.sha256()

    def serve(checkpoint: str) -> None:
        post(f"{args.url}/admin/weights", {"model": checkpoint}, admin_key)

    with tempfile.TemporaryDirectory() as folder:
        serve(MODEL)
        try:
            for step in range(args.steps):
                chats, counts = zip(*(question(rng) for _ in range(QUESTIONS)), strict=True)
                body = {
                    "prompt": tokenizer.apply_chat_template(list(chats), add_generation_prompt=True, tokenize=False),
                    "seed": [rng.getrandbits(32) for _ in chats],
                    "n": GROUP,
                    "max_tokens": MAX_TOKENS,
                    "temperature": 1,
                    "top_p": 1,
                    "top_k": 0,
                    "logprobs": 0,
                    "return_token_ids": True,
                }
                choices = post(f"{args.url}/v1/completions", body, api_key)["choices"]
                digest.update(json.dumps(choices).encode())
                rewards = torch.tensor([reward(each, counts[each["index"] // GROUP]) for each in choices])
                print(f"step {step:2}  reward {rewards.mean():.2f}  rollouts {digest.hexdigest()[:16]}", flush=True)

                for first in range(0, len(choices), GROUP):
                    if (own := rewards[first : first + GROUP]).std() > 0:  # equal rewards teach nothing
                        group_loss(model, choices[first : first + GROUP], own).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                # Two folders take turns, since a restarted worker reads the served weights from theirs.
                model.save_pretrained(checkpoint := f"{folder}/{step % 2}")
                serve(checkpoint)
        finally:
            serve(MODEL)  # the folder is about to go


if __name__ == "__main__":
    main()
