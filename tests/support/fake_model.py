"""A model with no arithmetic, for driving the real engine quickly.

The fake KV of a position is a hash of all that real KV would depend on, and of the cache salt. A step checks every
position that it attends to, so stale, missing, overwritten or wrongly shared blocks fail at once. Grammars go
through the real `Constraints`. What they allow depends on every token so far, so a wrong matcher draws wrong tokens.
"""

import functools
import itertools
import random
import zlib
from collections import defaultdict, deque

import numpy as np

from baton.engine.beams import BeamSearch
from baton.engine.constraints import Constraints
from baton.engine.plan_builder import PlanBuilder
from baton.engine.request_state import ChunkOutput
from baton.engine.sampling_batch import SamplingBatch
from baton.grammars.interface import Grammar, as_bitmask
from baton.kv_cache.layout import NO_BLOCK, KVLayout
from baton.kv_cache.spec import StateSpec, attention_spec
from baton.protocol.request import BeamStep, GrammarSpec, PromptOutput, PromptTable, Request, Sampling, Token
from baton.runner.plan import PersistentBatch
from tests.support.fake_images import FakeTower, check_image_rows, tokens_with_images
from tests.support.fake_weights import FIRST_WEIGHTS

BLOCK, VOCABULARY, STOP_TOKEN = 4, 50, 0


def layout_of(*windows):
    return KVLayout(tuple(attention_spec(1, 2, window) for window in windows), BLOCK, "float32")


LAYOUTS = [layout_of(0), layout_of(6), layout_of(9, 0, 9)]
TWO_WINDOWS = layout_of(3, 0, 13)
# Its state takes three blocks, and one more for each draft token.
HYBRID = KVLayout((StateSpec(1, 2, value_dim=2, conv_taps=3), attention_spec(1, 8)), BLOCK, "float32")


def fake_grammar(spec):
    return Grammar(FakeMatcher(zlib.crc32(spec.tree.encode())))


class FakeMatcher:
    """A matcher whose state is a checksum of the text, which decides the third of the tokens that may come next."""

    def __init__(self, state):
        self._state = state

    def tokens(self):
        return range(1 + self._state % 3, VOCABULARY, 3)

    def allowed(self):
        return _as_mask(self.tokens())

    def advance(self, token):
        self._state = zlib.crc32(bytes([token]), self._state)

    def is_complete(self):
        return self._state % 2 == 0

    def fork(self):
        return FakeMatcher(self._state)


@functools.cache
def _as_mask(tokens):
    return as_bitmask([token in tokens for token in range(VOCABULARY)])


class FakeModel:
    vocab_size, hidden_size = VOCABULARY, 1

    def __init__(self, layout=LAYOUTS[0], vision=None):
        self.layout, self.vision, self._tower, self._encodings = layout, vision, FakeTower(), deque()
        self.plans, self._builder, self._batch = deque(), PlanBuilder(), SamplingBatch(PersistentBatch())
        self.memory = defaultdict(lambda: [None] * BLOCK)
        self._constraints = Constraints(VOCABULARY, [STOP_TOKEN])
        self.weights, self.adapters, self.is_asleep, self.sleeps = {FIRST_WEIGHTS}, {}, False, 0

    def copy_block(self, source, target):
        self.memory[target] = list(self.memory[source])

    def expect_writes(self, blocks):
        pass

    def processors_named(self, names):
        return []

    def note(self, chunks):
        """Keeps the plan of a step that has just been scheduled, for `run`."""
        self._encodings.append([chunk.encoding for chunk in chunks if chunk.encoding])
        self.plans.append(self._builder.build([chunk for chunk in chunks if not chunk.encoding]))
        return chunks

    def run(self):
        """Runs the oldest plan, and sees nothing else of the engine."""
        plan, hooks = self.plans.popleft()
        chunks = self._batch.update(plan, hooks)
        requests = [chunk.req_state.request for chunk in chunks]
        versions = {request.weights or FIRST_WEIGHTS for request in requests}
        assert len(versions) <= 1 and versions <= self.weights and not self.is_asleep, "ran on the wrong weights"
        assert {request.adapter for request in requests} <= {"", *self.adapters.values()}, "ran on the wrong adapter"
        outputs = {
            chunk.planned.sequence: ChunkOutput(self._step(chunk), len(chunk.draft), chunk.accepted) for chunk in chunks
        }
        encoded = [ChunkOutput([], embeddings=self._tower.run(each)) for each in self._encodings.popleft()]
        return [outputs.get(planned.sequence, ChunkOutput([])) for planned in plan.chunks] + encoded

    def _step(self, chunk):
        """Runs one chunk, with a draft of any length that is mostly right."""
        request, sequence = chunk.req_state.request, chunk.sequence
        rng = random.Random(zlib.crc32(bytes(sequence.tokens)))
        for _ in range(rng.randint(0, chunk.planned.room)):
            right = outcome(request, sequence.tokens + chunk.draft, sequence.choice).id
            chunk.draft.append(right if rng.random() < 0.8 else (right + 1) % VOCABULARY)
        outcomes = self._compute(chunk)
        for sampler in [] if chunk.req_state.has_beams else chunk.samplers:
            while True:
                outcomes.append(token := self._draw(chunk.req_state, sampler))
                if sampler.matcher and token.id != STOP_TOKEN:
                    sampler.matcher.advance(token.id)
                sampler.tokens.append(token.id)
                sampler.has_ended = bool(token.finish_reason)
                if sampler.has_ended or chunk.draft[chunk.accepted :][:1] != [token.id]:
                    break
                chunk.accepted += 1
        return outcomes

    def _compute(self, chunk):
        layout, request = self.layout, chunk.req_state.request
        start = hash((request.cache_salt, request.prompt_table, request.weights, request.adapter))
        tokens = chunk.sequence.tokens[: chunk.end] + chunk.draft
        if self.vision:
            check_image_rows(chunk, self.vision.is_bidirectional)
            tokens = tokens_with_images(request, tokens)
        prefixes = list(itertools.accumulate(tokens, lambda *pair: hash(pair), initial=start))
        for group, (layer, *_) in enumerate(layout.layers_by_group[: layout.groups]):
            window = layout.specs[layer].window
            oldest = max(0, chunk.start + 1 - window) if window else 0
            for position in range(oldest, chunk.end + len(chunk.draft)):
                block = chunk.sequence.blocks[position // BLOCK * layout.groups + group]
                slots, kv = self.memory[block], (group, prefixes[position + 1])
                if position >= chunk.start:
                    slots[position % BLOCK] = kv
                assert block != NO_BLOCK and slots[position % BLOCK] == kv, "decoded from the wrong KV"
        if layout.state:
            self._move_state(chunk, prefixes)
        news = [PromptOutput(request.id, 0, chunk.start)] if chunk.planned.is_scored else []
        return news + [self._draw(chunk.req_state, beam) for beam in chunk.samplers if chunk.req_state.has_beams]

    def _move_state(self, chunk, prefixes):
        """A state is the hash of its prefix, in each of its blocks. Each further block has one draft token's."""
        state, count = chunk.planned.state, self.layout.state_blocks()

        def contents(position):
            return [[(piece, prefixes[position])] * BLOCK for piece in range(count)]

        stored = [self.memory[block] for block in state.blocks]
        assert not state.held or stored[:count] == contents(state.held), "began from the wrong state"
        replayed = prefixes[state.held + 1 : chunk.start + 1]
        assert [each[0] for each in stored[count : count + len(replayed)]] == replayed, "replayed the wrong drafts"
        assert state.settled == chunk.end and len(chunk.draft) <= len(state.blocks) - count
        for position, blocks in [*state.due_snapshots, (state.settled, state.blocks)]:
            self.memory.update(zip(blocks, contents(position), strict=False))
        self.memory.update(
            zip(state.blocks[count:], ([each] * BLOCK for each in prefixes[chunk.end + 1 :]), strict=False)
        )

    def _draw(self, req_state, sequence):
        allowed = range(VOCABULARY)
        if req_state.grammar:
            mask = self._constraints.allowed(req_state, sequence)
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()
        return outcome(req_state.request, sequence.tokens, sequence.choice, allowed)


def _allowed_after(request, tokens):
    if not request.grammar:
        return range(VOCABULARY)
    matcher = FakeMatcher(zlib.crc32(request.grammar.tree.encode() + bytes(tokens[len(request.prompt) :])))
    return [STOP_TOKEN, *matcher.tokens()] if matcher.is_complete() else matcher.tokens()


def outcome(request, tokens, choice, allowed=None):
    """Returns what follows `tokens`. Without `allowed`, it works out what the grammar allows from those tokens."""
    allowed = allowed or _allowed_after(request, tokens)
    index, luck = len(tokens) - len(request.prompt), zlib.crc32(bytes([choice, *tokens]))
    luck = zlib.crc32((request.weights + request.adapter).encode(), luck)

    def token(token_id):
        reason = "stop" if token_id == STOP_TOKEN else "length" if index + 1 == request.params.max_tokens else None
        return Token(request.id, index, token_id, reason, choice=choice)

    if not request.params.beam_width:
        return token(allowed[luck % len(allowed)])
    ranks = range(request.params.beam_width + 1)
    return BeamStep(request.id, [(token(allowed[(luck + r) % len(allowed)]), -(r + luck % 97 / 30)) for r in ranks])


def expected_tokens(request):
    """Returns the tokens of each choice, worked out with no engine and no KV."""
    if request.params.beam_width:
        search, beams = BeamSearch(request.params), [request.prompt]
        while beams:
            chosen = [search.add(index, outcome(request, beam, 0)) for index, beam in enumerate(beams)][-1]
            beams = [[*beams[parent], token] for parent, token in chosen]
        return [[token.id for token in answer] for answer in search.best()]
    answers = [[] for _ in range(request.params.n)]
    for choice, tokens in enumerate(answers):
        while len(tokens) < request.params.max_tokens and tokens[-1:] != [STOP_TOKEN]:
            tokens.append(outcome(request, request.prompt + tokens, choice).id)
    return answers


def random_request(rng, name, earlier, most_tokens=20, grammar_share=0.0):
    """Most prompts begin like an earlier request or its answer, and branch off anywhere."""
    stem = []
    if earlier and rng.random() < 0.8:
        other = rng.choice(earlier)
        stem = (other.prompt + expected_tokens(other)[0])[: rng.randint(0, 50)]
    prompt = (stem + [rng.randrange(3) for _ in range(rng.randint(0 if stem else 1, 20))])[:40]
    n = rng.choice([1, 1, 1, 2, 3, 5])
    sampling = functools.partial(Sampling, rng.randint(1, most_tokens), prompt_logprobs=rng.choice([None] * 9 + [0]))
    params = sampling(n=min(n, 2), beam_width=n) if rng.random() < 0.25 else sampling(n=n)
    table = rng.choice([None] * 8 + [PromptTable(1, b"abcd"), PromptTable(1, b"abce")])
    grammar = GrammarSpec(rng.choice("ab")) if grammar_share and rng.random() < grammar_share else None
    return Request(name, prompt, params, grammar, table, rng.choice(["", "", "", "tenant"]))
