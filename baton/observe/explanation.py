"""Says in words where a request's time went. The log and the dashboard show the same words."""

from collections import defaultdict

from baton.observe.records import RequestRecord, overlap
from baton.protocol.request import Awaited
from baton.router.events import LOST, why_moved

_NAMED_SHARE, _NAMED_PARTS, _NAMED_MOVES = 0.05, 4, 3
_LEAST_SENDING_SECONDS = 0.05
_WAITS = {
    Awaited.PREPARATION: "reading and tokenizing it",
    Awaited.GRAMMAR: "waiting for its grammar to compile",
    Awaited.BATCH_SLOT: "waiting for a batch slot",
    Awaited.KV_BLOCKS: "waiting for KV blocks",
    Awaited.ADAPTER: "waiting for its adapter",
    Awaited.IMAGES: "waiting for its images to be encoded",
    Awaited.TURN: "waiting for its turn",
    Awaited.WORKER: "waiting for a worker that can take it",
    Awaited.SILENT_WORKER: "with no answer",
    Awaited.CLIENT: "waiting for its client to read",
    Awaited.OPERATOR: "waiting for an operator's pause to end",
}
_STAGES = {"load": "loading its cached prefix", "prefill": "in prefill", "decode": "decoding"}


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{round(1000 * seconds, 2):.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _at(words: str, worker: str | None, preposition: str = "on") -> str:
    return f"{words} {preposition} {worker}" if worker else words


def time_spent(record: RequestRecord) -> list[tuple[str, float]]:
    """Divides a request's latency among its waits and stages, the longest first."""
    parts, stalled = defaultdict[str, float](float), record.stalled_seconds
    for wait in record.waits:
        preposition = "from" if wait.awaits is Awaited.SILENT_WORKER else "on"
        parts[_at(_WAITS[wait.awaits], wait.worker, preposition)] += wait.end - wait.start
    for span in record.spans:
        if span.name in _STAGES:
            seconds = span.end - span.start - sum(overlap(span, wait) for wait in record.waits)
            shared = min(stalled, seconds) if span.name == "decode" else 0.0
            stalled -= shared
            parts[_at(_STAGES[span.name], span.worker)] += seconds - shared
            parts["decoding in steps shared with others' prompts"] += shared
    # A transfer counts only where no prefill hides it.
    has_handoff = any(decision.ctx_server for decision in record.decisions)
    parts["in the handoff" if has_handoff else "in the router"] = record.latency - sum(parts.values())
    return sorted(parts.items(), key=lambda part: -part[1])


def _miss(record: RequestRecord, name: str) -> str:
    target = f"(target {duration(record.missed_targets[name])})"
    if name == "itl":
        mean = (
            "" if record.time_per_output_token is None else f"{duration(record.time_per_output_token)} on average and "
        )
        return f"its gaps between tokens were {mean}{duration(record.longest_gap or 0.0)} at most {target}"
    if record.time_to_first_token is None:
        return f"it had no token after {duration(record.latency)} {target}"
    return f"its first token took {duration(record.time_to_first_token)} {target}"


def explain(record: RequestRecord, answered_seconds: float = 0.0) -> str:
    """`answered_seconds` is how long after the request's arrival its answer was over, if that is known."""
    parts = [part for part in time_spent(record)[:_NAMED_PARTS] if part[1] >= _NAMED_SHARE * record.latency]
    said = ["it spent " + ", ".join(f"{duration(seconds)} {words}" for words, seconds in parts)] if parts else []
    if record.missed_targets:
        said.insert(0, "slow: " + ", and ".join(_miss(record, name) for name in record.missed_targets))
    losses_first = sorted(record.moves, key=lambda move: move.cause != LOST)
    moves = sorted(losses_first[:_NAMED_MOVES], key=lambda move: move.at)
    said += [f"it moved off {move.worker} after {duration(move.at)}, since {why_moved(move.cause)}" for move in moves]
    if more := len(record.moves) - len(moves):
        said.append(f"it moved {counted(more, 'more time')}")
    if record.recomputes:
        said.append("its handoff failed, so its prompt was computed again")
    if (sending := answered_seconds - record.latency) > max(_LEAST_SENDING_SECONDS, _NAMED_SHARE * record.latency):
        said.append(f"the router then took {duration(sending)} to get the answer to its client")
    return "; ".join(said)
