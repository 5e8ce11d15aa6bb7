"""The sequences of one worker, taken through steps. A step is `plan`, then `ModelRunner.run`, then `apply`."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future

from baton.engine.blocks import BlockPool, Holder
from baton.engine.grammar import Grammar
from baton.engine.scheduler import Chunk, Scheduler
from baton.engine.sequence import Phase, Sequence, State
from baton.engine.settings import EngineSettings
from baton.errors import RequestError
from baton.kernels.kv_layout import KVLayout
from baton.protocol.request import Failure, GrammarSpec, Request, Token


class Engine:
    """A plain state machine. Requests may be added and cancelled while a step runs."""

    def __init__(
        self,
        settings: EngineSettings,
        layout: KVLayout,
        vocab_size: int,
        compile_grammar: Callable[[GrammarSpec], Future[Grammar]],
    ) -> None:
        self.layout = layout
        self.pool = BlockPool(settings.num_blocks)
        self.scheduler = Scheduler(self.pool, layout, settings.max_batch_size, settings.max_num_tokens)
        self.sequences: dict[str, Sequence] = {}
        self.prompt_tokens_computed = 0
        self.tokens_generated = 0
        self._longest_request = settings.longest_request
        self._vocab_size = vocab_size
        self._compile_grammar = compile_grammar

    def add(self, request: Request, phase: Phase = Phase.BOTH, generated: Iterable[int] = ()) -> Sequence:
        """Kernels check no bounds, so what would take them outside the model or the pool stops here."""
        sequence = Sequence(request, phase, [*request.prompt, *generated])
        if not request.prompt or not 0 <= min(sequence.tokens) <= max(sequence.tokens) < self._vocab_size:
            raise RequestError(f"a prompt needs at least one token, with ids from 0 to {self._vocab_size - 1}")
        if not sequence.generated_count < request.params.max_tokens:
            raise RequestError("max_tokens leaves nothing to generate")
        if sequence.most_tokens >= self._longest_request:
            needed = sequence.most_tokens + 1
            raise RequestError(f"the request needs {needed} tokens, and this worker's limit is {self._longest_request}")
        assert request.id not in self.sequences
        if request.grammar:
            sequence.grammar = self._compile_grammar(request.grammar)
        self.sequences[request.id] = sequence
        self.scheduler.add(sequence)
        return sequence

    def cancel(self, request_id: str) -> None:
        if sequence := self.sequences.pop(request_id, None):
            self.scheduler.remove(sequence)

    def plan(self) -> list[Chunk]:
        chunks = self.scheduler.plan()
        for chunk in chunks:
            chunk.sequence.reservation.hold(Holder.STEP)
        return chunks

    def apply(self, chunks: list[Chunk], outcomes: list[Token | Failure | None]) -> list[Token | Failure]:
        """Returns the outcomes of the sequences that were not cancelled meanwhile."""
        kept = []
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            sequence = chunk.sequence
            sequence.reservation.release(Holder.STEP)
            self.prompt_tokens_computed += max(0, min(chunk.end, len(sequence.request.prompt)) - chunk.start)
            if sequence.state is State.DONE:
                continue
            sequence.computed = chunk.end
            if outcome is None:
                continue
            kept.append(outcome)
            if isinstance(outcome, Token):
                sequence.tokens.append(outcome.id)
                self.tokens_generated += 1
            if isinstance(outcome, Failure) or outcome.finish_reason or sequence.phase is Phase.CONTEXT:
                self.cancel(sequence.request.id)
        return kept
