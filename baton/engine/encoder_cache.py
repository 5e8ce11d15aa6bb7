"""Keeps the embeddings of the image crops that a worker's prompts need, and says what to encode next. No I/O, no clock.

A request uses each of its crops from when it can run until its KV is past that crop. So a crop in a cached prefix is
never asked for, and one that several requests need is encoded once.
"""

from collections import OrderedDict
from collections.abc import Callable

from baton.engine.request_state import CropKey, CropState, EncodingSlice, Phase, RequestState
from baton.errors import RequestError
from baton.models.vision_config import VisionConfig
from baton.protocol.request import ImageCrop, Request
from baton.runner.settings import SCORED_ROWS, EngineSettings


class EncoderCache:
    """Its owner gives each crop in `missing` its pixels or its embeddings. The tower takes one crop at a time."""

    def __init__(self, settings: EngineSettings, vision: VisionConfig | None) -> None:
        self.missing: dict[CropState, None] = {}
        self.on_missing: Callable[[CropState], None] = lambda state: None
        self.encoded = self.hits = 0
        self._settings, self._vision = settings, vision
        self._in_use: dict[CropKey, CropState] = {}
        self._idle: OrderedDict[CropKey, bytes] = OrderedDict()  # the last used last
        self._idle_bytes = 0
        self._under_way: CropState | None = None

    def check(self, request: Request, phase: Phase) -> None:
        """Refuses crops that the tower has no room for."""
        if not (vision := self._vision):
            raise RequestError("this worker has loaded no vision tower (limit_mm_per_prompt)")
        end, settings = 0, self._settings
        for crop in request.images:
            most = min(vision.most_tokens, settings.max_seq_len)
            if crop.start < end or min(crop.rows, crop.columns) < 1 or crop.tokens > most:
                raise RequestError(f"an image's crop must have from 1 to {most} tokens of its own")
            end = crop.end
        if phase is Phase.ENCODING:
            return
        if end >= len(request.prompt):
            raise RequestError("a prompt cannot end inside an image")
        if vision.is_bidirectional and vision.most_tokens > SCORED_ROWS and request.params.scores_prompt:
            raise RequestError("this model cannot score a prompt that has an image", "prompt_logprobs")

    def pixel_bytes(self, state: CropState) -> int:
        return state.crop.tokens * self._tower.token_bytes

    def embedding_bytes(self, state: CropState) -> int:
        return state.crop.tokens * 4 * self._tower.output_size

    def give_pixels(self, state: CropState, pixels: bytes) -> None:
        assert len(pixels) == self.pixel_bytes(state)
        del self.missing[state]
        state.pixels = pixels

    def give_embeddings(self, state: CropState, embeddings: bytes) -> None:
        assert len(embeddings) == self.embedding_bytes(state)
        del self.missing[state]
        state.embeddings = embeddings

    def keep_uncached(self, state: CropState) -> None:
        """Keeps a crop's embeddings, and the KV that is made from them, out of the caches."""
        state.is_cacheable = False
        for req_state in state.users:
            req_state.is_cacheable = False

    def can_go_on(self, req_state: RequestState) -> bool:
        """Brings a runnable request's crops up to date. Returns whether a step has work to do for it."""
        computed, crops = req_state.lead.computed, req_state.crops
        if computed >= req_state.request.images_end and not crops:
            return True
        for crop in req_state.request.images:
            if crop.end > computed and crop not in crops:
                crops[crop] = self._acquire(req_state, CropState(_key_of(req_state.request, crop.id), crop))
        self._release(req_state, dict(self._ahead(req_state)))
        return self.ready_until(req_state, computed + 1) > computed or self.can_encode(req_state)

    def release(self, req_state: RequestState) -> None:
        self._release(req_state, {})

    def ready_until(self, req_state: RequestState, end: int) -> int:
        """Returns the position, at most `end`, up to which the embeddings that the request needs are here."""
        if req_state.phase is Phase.ENCODING:
            return 0
        return min([end, *(crop.start for crop, state in self._ahead(req_state) if not state.embeddings)])

    def cost_left(self, req_state: RequestState) -> float:
        """Returns the encoding that the request waits for, in tokens of prefill."""
        return sum(state.crop.cost * (1 - state.planned / self._work_of(state)) for state in self._unready(req_state))

    def can_encode(self, req_state: RequestState) -> bool:
        return any(state.pixels for state in self._unready(req_state))

    def take_slice(self, req_state: RequestState, cost: float) -> EncodingSlice:
        """Plans about so much encoding. Another request's crop that is under way has to be finished first."""
        state = self._under_way = self._under_way or next(each for each in self._unready(req_state) if each.pixels)
        whole, least, first = self._work_of(state), self._tower.least_slice, state.planned
        state.planned = min(whole, first + max(1, int(cost / state.crop.cost * whole) // least) * least)
        taken = EncodingSlice(
            state, state.pixels, range(first, state.planned), state.crop.cost * (state.planned - first) / whole
        )
        if state.planned == whole:
            self._under_way, state.pixels = None, b""
        return taken

    def on_encoded(self, state: CropState, embeddings: bytes) -> None:
        state.embeddings, self.encoded = embeddings, self.encoded + 1
        if not state.users:
            self._keep(state)

    def whole_end(self, req_state: RequestState, start: int, end: int, most: int) -> int:
        """Moves a chunk's end out of a crop whose tokens all see each other: back, or else on as far as `most`."""
        for crop in req_state.crops if self._tower.is_bidirectional and end > start else ():
            if crop.start < end < crop.end:
                return crop.end if crop.start <= start and crop.end <= most else max(start, crop.start)
        return end

    def clear(self) -> None:
        self._idle.clear()
        self._idle_bytes = 0
        for state in self._in_use.values():
            state.is_cacheable = False

    @property
    def _tower(self) -> VisionConfig:
        assert self._vision
        return self._vision

    def _work_of(self, state: CropState) -> int:
        return self._tower.stages * state.crop.tokens

    def _ahead(self, req_state: RequestState) -> list[tuple[ImageCrop, CropState]]:
        return [(crop, state) for crop, state in req_state.crops.items() if crop.end > req_state.lead.computed]

    def _unready(self, req_state: RequestState) -> list[CropState]:
        return list(dict.fromkeys(state for _, state in self._ahead(req_state) if not state.embeddings))

    def _acquire(self, req_state: RequestState, new: CropState) -> CropState:
        state = self._in_use.setdefault(new.key, new)
        state.users[req_state] = None
        if state is new:
            state.embeddings = self._idle.pop(state.key, b"")
            self._idle_bytes -= len(state.embeddings)
        if state is new and not state.embeddings:
            self.missing[state] = None
            self.on_missing(state)
        else:
            self.hits += 1
        return state

    def _release(self, req_state: RequestState, kept: dict[ImageCrop, CropState]) -> None:
        held, still_used, req_state.crops = req_state.crops, set(kept.values()), kept
        for state in dict.fromkeys(each for each in held.values() if each not in still_used):
            del state.users[req_state]
            if not state.users:
                del self._in_use[state.key]
                self.missing.pop(state, None)
                self._under_way = None if self._under_way is state else self._under_way
                self._keep(state)

    def _keep(self, state: CropState) -> None:
        if state.embeddings and state.is_cacheable and state.key not in self._idle:
            self._idle[state.key] = state.embeddings
            self._idle_bytes += len(state.embeddings)
        while self._idle_bytes > self._settings.encoder_cache_bytes:
            self._idle_bytes -= len(self._idle.popitem(last=False)[1])


def _key_of(request: Request, crop_id: str) -> CropKey:
    """The salt changes no embedding, but keeps a tenant from learning by the clock what another has sent."""
    return crop_id, request.weights, request.cache_salt
