"""The model on its kernels: from a step's chunks to their next tokens."""

import hashlib
from collections.abc import Collection
from dataclasses import astuple
from pathlib import Path

from baton.engine.grammar import GrammarError
from baton.engine.scheduler import Chunk
from baton.engine.sequence import Sequence
from baton.engine.settings import EngineSettings
from baton.kernels.interface import NUMERICS_VERSION, Draw, Drawn, Kernels, Span
from baton.kernels.noise import noise_key
from baton.models.checkpoint import Checkpoint
from baton.models.config import read_model_config
from baton.models.llama import Llama
from baton.protocol.request import Failure, FinishReason, Token


class ModelRunner:
    """`run` may be called from a thread of its own. It changes nothing of a sequence but its matcher."""

    def __init__(
        self, settings: EngineSettings, kernels: Kernels, num_tokens: int, stop_tokens: Collection[int]
    ) -> None:
        folder = Path(settings.model_folder)
        config = read_model_config(folder)
        checkpoint = Checkpoint(folder, settings.dtype)
        model = Llama(config, checkpoint, kernels, settings.max_seq_len)
        self.kernels = kernels
        self.vocab_size = config.vocab_size
        self.cache = kernels.allocate_cache(
            config.kv_layout(settings.tokens_per_block, settings.kv_dtype), settings.num_blocks
        )
        self.model_id = _short_hash(checkpoint.identity, astuple(config), settings.dtype)
        self.numerics_id = _short_hash(self.model_id, settings.kv_dtype, kernels.family, NUMERICS_VERSION)
        self.forward = kernels.prepare(
            lambda ops: model.forward(ops, self.cache), settings.max_num_tokens, settings.max_batch_size
        )
        self._num_tokens = min(num_tokens, config.vocab_size)
        self._stop_tokens = stop_tokens

    def warm_up(self) -> None:
        """Compiles or loads every kernel that a request can reach."""
        logits = self.forward([Span([0], 0, [0], 1)])
        self.kernels.sample(logits, [Draw(0.0, 0, 1.0, 0)], self._num_tokens)

    def run(self, chunks: list[Chunk]) -> list[Token | Failure | None]:
        """For each chunk, its next token; None for a chunk that samples none."""
        spans = [
            Span(
                chunk.sequence.tokens[chunk.start : chunk.end],
                chunk.start,
                chunk.sequence.reservation.blocks,
                chunk.samples,
            )
            for chunk in chunks
        ]
        logits = self.forward(spans)
        sampling = [chunk.sequence for chunk in chunks if chunk.samples]
        outcomes: dict[Sequence, Token | Failure] = {}
        draws = []
        for sequence in sampling:
            try:
                draws.append(_draw_for(sequence))
            except GrammarError as error:
                outcomes[sequence] = _grammar_failure(sequence, error)
                draws.append(Draw(0.0, 0, 1.0, 0))  # keeps the others' rows in place
        for sequence, drawn in zip(sampling, self.kernels.sample(logits, draws, self._num_tokens), strict=True):
            if sequence not in outcomes:
                outcomes[sequence] = self._outcome(sequence, drawn)
        return [outcomes.get(chunk.sequence) for chunk in chunks]

    def _outcome(self, sequence: Sequence, drawn: Drawn) -> Token | Failure:
        request, matcher = sequence.request, sequence.matcher
        if drawn.token is None:
            if matcher and not matcher.allowed().any():
                return _grammar_failure(sequence, GrammarError("no token can continue the output"))
            return Failure(request.id, "the model's logits are not finite; try `dtype: float32`", 500)
        try:
            if matcher:
                matcher.advance(drawn.token)
        except GrammarError as error:
            return _grammar_failure(sequence, error)
        reason: FinishReason | None = None
        if (drawn.token in self._stop_tokens and not request.params.ignore_eos) or (matcher and matcher.has_ended()):
            reason = "stop"
        elif sequence.generated_count + 1 == request.params.max_tokens:
            reason = "length"
        return Token(request.id, sequence.generated_count, drawn.token, reason, drawn.logprob, drawn.top_logprobs)


def _draw_for(sequence: Sequence) -> Draw:
    request, params = sequence.request, sequence.request.params
    if sequence.grammar and not sequence.matcher:
        sequence.matcher = sequence.grammar.result().matcher(sequence.tokens[len(request.prompt) :])
    key = noise_key(params.seed, request.choice_index, len(sequence.tokens))
    allowed = sequence.matcher.allowed() if sequence.matcher else None
    return Draw(params.temperature, params.top_k, params.top_p, key, params.logprobs, allowed)


def _grammar_failure(sequence: Sequence, error: GrammarError) -> Failure:
    return Failure(sequence.request.id, f"response_format cannot be enforced: {error}", 400)


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
