"""Logits processors that the tests' servers load by import path."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import torch

from baton import BatchedLogitsProcessor

_DRAINING = []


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


def gate(request_id, logits, tokens):
    """Holds the model up for as long as a test keeps a file that names this length."""
    while Path(f"gate-{len(tokens)}").exists():
        time.sleep(0.02)


def sabotage(request_id, logits, tokens):
    """Once, at the length that a test's file names: signals a process, or hangs."""
    time.sleep(0.1 * bool(_DRAINING))  # so that the stream cannot end before it is moved
    plan = Path(f"sabotage-{request_id.split('/')[0]}.json")
    with contextlib.suppress(FileNotFoundError):
        length, pid, number = json.loads(plan.read_text())
        if len(tokens) >= length:
            plan.unlink()
            _DRAINING.extend([pid] * (number == signal.SIGTERM))
            if pid:
                os.kill(pid, number)
            else:
                time.sleep(3600)


def poison(request_id, logits, tokens):
    os._exit(3)
