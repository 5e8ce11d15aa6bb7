"""Reads the Mooncake and Azure traces, and others in their formats, as sessions."""

import re
from pathlib import Path

from baton.evals.load.timestamps import seconds_of
from baton.evals.load.workloads import MAX_TOKENS, Call, Segment, UserSession, time_scaled
from baton.rows import DataRow, is_table, read_csv, read_jsonl

MOONCAKE_BLOCK_TOKENS = 512
_LATEST_MILLISECONDS = 10**14
_MOONCAKE_KEYS = ("timestamp", "input_length", "output_length", "hash_ids")


def read_trace(path: Path) -> tuple[UserSession, ...]:
    """A trace's sessions in order of time, from 0. A table is read as Azure's, and any other file as Mooncake's."""
    if is_table(path):
        rows = read_csv(path, ["context_tokens"], ["timestamp", "generated_tokens"])
        times = seconds_of(rows, "timestamp")
        sessions = [_azure(row, n, times[n]) for n, row in enumerate(rows)]
    else:
        sessions = [_mooncake(row, n) for n, row in enumerate(read_jsonl(path, _MOONCAKE_KEYS))]
    return time_scaled(sorted(sessions, key=lambda session: session.at_seconds), 1)


def _azure(row: DataRow, number: int, seconds: float) -> UserSession:
    prompt = ((f"row {number}", _length(row, "context_tokens")),)
    return UserSession((Call(prompt, _length(row, "generated_tokens")),), seconds)


def _mooncake(row: DataRow, number: int) -> UserSession:
    blocks = row.get("hash_ids", list, "a list") if "hash_ids" in row.fields else []
    if not all(re.fullmatch(r"-?\d+(\.0)?", str(block)) for block in blocks):
        row.refuse("hash_ids should be a list of integers")
    prompt: list[Segment] = []
    left = _length(row, "input_length")
    for block in blocks[: -(-left // MOONCAKE_BLOCK_TOKENS)]:
        prompt.append((f"block {str(block).removesuffix('.0')}", min(left, MOONCAKE_BLOCK_TOKENS)))
        left -= prompt[-1][1]
    if left:
        prompt.append((f"row {number}", left))
    call = Call(tuple(prompt), _length(row, "output_length"))
    return UserSession((call,), row.number("timestamp", 0, _LATEST_MILLISECONDS) / 1000)


def _length(row: DataRow, key: str) -> int:
    """A length in tokens, of at least 1: a trace may record 0, which no request can ask for."""
    return max(1, row.count(key, 0, MAX_TOKENS))
