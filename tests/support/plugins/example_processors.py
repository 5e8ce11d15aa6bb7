"""Logits processors that the tests' servers load by import path."""

import os

import torch

from baton import BatchedLogitsProcessor


def no_repeats(request_id, logits, tokens):
    logits[[token for token in tokens[-8:] if token < len(logits)]] = -torch.inf


class Ramp(BatchedLogitsProcessor):
    def __call__(self, request_ids, logits, tokens):
        return logits + torch.arange(logits.shape[1]) % 5


def broken(request_id, logits, tokens):
    if len(tokens) > 2:
        raise KeyError("on purpose")


def parrot(request_id, logits, tokens):
    prompt_length, script = request_id.split(":", 1)
    if (index := len(tokens) - int(prompt_length)) < len(script):
        logits[ord(script[index]) - 256] += 1000


def logged(request_id, logits, tokens):
    with open("calls.log", "a") as log:
        print(os.getpid(), request_id, len(tokens), file=log)
