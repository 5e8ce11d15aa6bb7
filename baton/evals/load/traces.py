"""Reads the Mooncake and Azure traces, and others in their formats, as visits."""

from datetime import UTC, datetime
from pathlib import Path

from baton.evals.load.workloads import MAX_TOKENS, Call, Stretch, Visit, time_scaled
from baton.rows import Row, read_csv, read_jsonl

MOONCAKE_BLOCK_TOKENS = 512
_LATEST_MILLISECONDS = 10**14


def read_trace(path: Path) -> tuple[Visit, ...]:
    """A `.csv` file is Azure's, and any other Mooncake's. The visits are in order of time, from 0."""
    is_azure = path.suffix.lower() == ".csv"
    visits = [
        (_azure if is_azure else _mooncake)(row, n)
        for n, row in enumerate((read_csv if is_azure else read_jsonl)(path))
    ]
    return time_scaled(sorted(visits, key=lambda visit: visit.at_seconds), 1)


def _azure(row: Row, number: int) -> Visit:
    try:
        time = datetime.fromisoformat(row.text("timestamp").strip())
    except ValueError:
        row.refuse(f"timestamp should be like 2023-11-16 18:15:46.68, not {row.text('timestamp')[:40]!r}")
    prompt = ((f"row {number}", _length(row, "contexttokens")),)
    return Visit((Call(prompt, _length(row, "generatedtokens")),), time.replace(tzinfo=time.tzinfo or UTC).timestamp())


def _mooncake(row: Row, number: int) -> Visit:
    blocks = row.get("hash_ids", list, "a list of integers") if "hash_ids" in row.fields else []
    if not all(isinstance(block, int) for block in blocks):
        row.refuse("hash_ids should be a list of integers")
    prompt: list[Stretch] = []
    left = _length(row, "input_length")
    for block in blocks[: -(-left // MOONCAKE_BLOCK_TOKENS)]:
        prompt.append((f"block {block}", min(left, MOONCAKE_BLOCK_TOKENS)))
        left -= prompt[-1][1]
    if left:
        prompt.append((f"row {number}", left))
    call = Call(tuple(prompt), _length(row, "output_length"))
    return Visit((call,), row.number("timestamp", 0, _LATEST_MILLISECONDS) / 1000)


def _length(row: Row, key: str) -> int:
    """A trace may record 0, which no request can ask for."""
    return max(1, row.count(key, 0, MAX_TOKENS))
