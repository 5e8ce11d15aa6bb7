"""The real engine around a fake model, audited after every step."""

import time
from collections import Counter, defaultdict

from baton.engine.engine import Engine
from baton.engine.loop import EngineLoop, LocalCore
from baton.protocol.request import Request, Sampling, Token
from tests.support.audits import audit_kv
from tests.support.fake_model import BLOCK, LAYOUTS, FakeModel
from tests.support.in_process import engine_settings


class Harness(Engine):
    def __init__(self, layout=LAYOUTS[0], grammar=None, pacing=None, **changes):
        self.model = FakeModel(layout)
        self.under_way = []
        self.tokens = defaultdict(lambda: defaultdict(list))  # by request and choice
        super().__init__(engine_settings(tokens_per_block=BLOCK, **changes), self.model, lambda _: grammar, pacing)
        self.loop = EngineLoop(
            LocalCore(self, self._deliver), lambda steps: self.under_way.extend(map(self.model.note, steps)), time.time
        )

    def submit(self, name, prompt, max_tokens=5, grammar=None, salt="", table=None, **sampling):
        prompt = [1 + sum(name.encode()) % 49] * prompt if isinstance(prompt, int) else list(prompt)
        return self.add(Request(name, prompt, Sampling(max_tokens, **sampling), grammar, table, salt))

    def step(self, meanwhile=lambda: None):
        """Runs one step, and returns how many tokens each request computed in it."""
        self.loop.turn()
        chunks = self.under_way.pop(0) if self.under_way else []
        meanwhile()
        self.audit()
        self.loop.apply(chunks, self.model.run() if chunks else [])
        self.audit()
        counts = Counter()
        for chunk in chunks:
            counts[chunk.req_state.request.id] += chunk.end - chunk.start
        return counts

    def drain(self):
        while self.req_states or self.under_way:
            assert self.step(), "stuck"
        assert self.kv.reserved_blocks == 0

    def cached(self, prompt, max_tokens=1, **options):
        """Runs a request alone. Returns how much of its prompt it reused."""
        before, req_state = self.prompt_tokens_computed, self.submit("alone", prompt, max_tokens, **options)
        self.tokens.clear()
        self.drain()
        assert req_state.cached_tokens + self.prompt_tokens_computed - before == len(req_state.request.prompt)
        return req_state.cached_tokens

    def audit(self):
        audit_kv(self)

    def _deliver(self, outcome):
        if isinstance(outcome, Token):
            self.tokens[outcome.request_id][outcome.choice].append(outcome.id)
