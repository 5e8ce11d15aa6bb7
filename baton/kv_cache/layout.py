"""Deals a model's layers into cache groups, and works out the size of a block and how many a request needs."""

import bisect
from dataclasses import dataclass, replace
from functools import cached_property, partial

from baton.kv_cache.spec import PANEL, CacheSpec, StateSpec

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
QUANTIZED_KV_DTYPES = ("int8", "fp8")
KV_DTYPE_BYTES = DTYPE_BYTES | dict.fromkeys(QUANTIZED_KV_DTYPES, 1)
SCALE_BYTES = 4  # of one token in one head of quantized KV: a bf16 for its key, and one for its value
NO_BLOCK = -1  # in a block table: behind a sliding window, and never read
_MOST_PADDING = 0.1


def head_token_bytes(spec: CacheSpec, dtype: str) -> int:
    """The bytes that one head keeps for one token, with any scales."""
    has_scales = dtype in QUANTIZED_KV_DTYPES and not isinstance(spec, StateSpec)
    return spec.head_elements * KV_DTYPE_BYTES[dtype] + (SCALE_BYTES if has_scales else 0)


@dataclass(frozen=True)
class KVLayout:
    """The layout of the KV pool, which is also that of a block on the wire.

    A group is some layers with equal specs, and a block holds one group's layers end to end. Every block has the same
    size, so one pool serves all groups: a group of narrow layers just has more of them. A logical block is
    `tokens_per_block` tokens of a sequence, and has one block in each group. A block table is flat: logical block n
    has its blocks at `n * groups + group`. The ranks of an instance share their tables, and each holds its own layers
    and heads of every block.

    A sequence's recurrent state takes a fixed number of the same blocks, which are in no block table. Each holds the
    next `state_piece_floats` of every head of every state layer, so ranks divide it as they do any other block. Those
    layers count as one more group, after the table's.

    In quantized KV an element is a byte. A head has its codes where its spec puts the keys and values, and then its
    scales as [2][tokens]: the keys', and the values'. A latent's key scale is that of the part after its value.
    """

    specs: tuple[CacheSpec, ...]  # one for each layer; none for an encoder, whose requests need no blocks
    tokens_per_block: int
    dtype: str
    held_heads: tuple[range, ...] | None = None  # a rank's KV heads in each layer; None is the whole model
    first_position: int = 0  # earlier slots are never written, and no token sees them

    @property
    def is_quantized(self) -> bool:
        return self.dtype in QUANTIZED_KV_DTYPES

    @property
    def element_bytes(self) -> int:
        return KV_DTYPE_BYTES[self.dtype]

    @property
    def float_dtype(self) -> str:
        """The dtype of what goes with the KV and is never quantized, such as a draft head's pool."""
        return "bfloat16" if self.is_quantized else self.dtype

    @cached_property
    def state(self) -> StateSpec | None:
        """The spec of the layers that keep a recurrent state. A model has at most one kind."""
        return next((spec for spec in self.specs if isinstance(spec, StateSpec)), None)

    @cached_property
    def state_piece_floats(self) -> int:
        """About as many as fit in a block of the whole model's KV. It rounds to whichever side pads less."""
        assert self.state
        paged = KVLayout(tuple(spec for spec in self.specs if spec != self.state), self.tokens_per_block, self.dtype)
        heads = self.specs.count(self.state) * self.state.kv_heads
        room = min(paged.block_bytes // (4 * heads), self.state.head_floats())
        fewer = room // PANEL * PANEL
        return fewer if room * room < fewer * (fewer + PANEL) else fewer + PANEL

    def state_blocks(self, draft_tokens: int = 0) -> int:
        """The blocks of one sequence's recurrent state. A handoff or a snapshot has none for drafts."""
        return -(-self.state.head_floats(draft_tokens) // self.state_piece_floats) if self.state else 0

    @cached_property
    def groups_by_spec(self) -> dict[CacheSpec, range]:
        """The groups of each distinct spec. Specs that keep every token come first."""
        paged = dict.fromkeys(spec for spec in self.specs if spec != self.state)
        specs = sorted(paged, key=lambda spec: not spec.keeps_all)
        kinds = [(spec.kv_heads * head_token_bytes(spec, self.dtype), self.specs.count(spec)) for spec in specs]
        counts = _count_groups(kinds)
        return {spec: range(sum(counts[:index]), sum(counts[: index + 1])) for index, spec in enumerate(specs)}

    @cached_property
    def expiring(self) -> dict[CacheSpec, range]:
        """The part of `groups_by_spec` whose old blocks are given up."""
        return {spec: groups for spec, groups in self.groups_by_spec.items() if not spec.keeps_all}

    @cached_property
    def groups(self) -> int:
        return sum(map(len, self.groups_by_spec.values()))

    @cached_property
    def full_groups(self) -> int:
        return self.groups - sum(map(len, self.expiring.values()))

    @cached_property
    def layers_by_group(self) -> list[list[int]]:
        """The held layers of each group. They are dealt in turn, so that a pipeline stage has some of every group."""
        dealt = []
        for spec, groups in self.groups_by_spec.items():
            layers = [layer for layer, own in enumerate(self.specs) if own == spec]
            dealt += [layers[first :: len(groups)] for first in range(len(groups))]
        if self.state:
            dealt.append([layer for layer, own in enumerate(self.specs) if own == self.state])
        return [[layer for layer in layers if self.heads_of(layer)] for layers in dealt]

    def heads_of(self, layer: int) -> range:
        return range(self.specs[layer].kv_heads) if self.held_heads is None else self.held_heads[layer]

    def spec_of(self, layer: int) -> CacheSpec:
        """The layer's spec, with only the heads that are held."""
        return replace(self.specs[layer], kv_heads=len(self.heads_of(layer)))

    def place_of(self, layer: int) -> tuple[int, int]:
        """The layer's group, and its index within that group's blocks."""
        return next((group, held.index(layer)) for group, held in enumerate(self.layers_by_group) if layer in held)

    def layer_bytes(self, layer: int) -> int:
        if self.specs[layer] == self.state:
            return len(self.heads_of(layer)) * self.state_piece_floats * 4
        return len(self.heads_of(layer)) * head_token_bytes(self.specs[layer], self.dtype) * self.tokens_per_block

    def layer_elements(self, layer: int) -> int:
        return self.layer_bytes(layer) // self.element_bytes

    def head_stride(self, layer: int) -> int:
        """The elements from one to the next of a layer's heads in a block."""
        return self.layer_elements(layer) // len(self.heads_of(layer))

    @cached_property
    def block_elements(self) -> int:
        return max((sum(map(self.layer_elements, layers)) for layers in self.layers_by_group), default=0)

    @property
    def block_bytes(self) -> int:
        return self.block_elements * self.element_bytes

    def logical_blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def entries_read(self, first: int, end: int, position: int) -> list[int]:
        """The table entries of logical blocks `first` to `end` that the token at `position` reads."""
        size = self.tokens_per_block
        oldest = [spec.first_block_read(position, size) for spec, groups in self.groups_by_spec.items() for _ in groups]
        return [
            index * self.groups + group
            for index in range(first, end)
            for group in range(self.groups)
            if index >= oldest[group]
        ]

    def entries_to_load(self, first: int, end: int, position: int) -> list[tuple[int, int]]:
        """The same as (logical block, group), and then any state at `position`, whose blocks count as more groups."""
        entries = [divmod(entry, self.groups) for entry in self.entries_read(first, end, position)]
        state_blocks = self.state_blocks() if end * self.tokens_per_block >= position else 0
        return entries + [(end - 1, self.groups + piece) for piece in range(state_blocks)]

    def blocks_needed(
        self, tokens: int, chunk_tokens: int, branches: int = 1, shared_tokens: int = 0, draft_tokens: int = 0
    ) -> int:
        """The most blocks held at once by `branches` sequences of `tokens`, computed in chunks of that size."""
        shared = shared_tokens // self.tokens_per_block
        whole = shared + branches * (self.logical_blocks_for(tokens) - shared)
        needed = self.full_groups * whole + branches * self.state_blocks(draft_tokens)
        for spec, groups in self.expiring.items():
            held = self.logical_blocks_for(spec.most_tokens_held(tokens, chunk_tokens, self.tokens_per_block))
            needed += len(groups) * min(whole, branches * held)
        return needed

    def tokens_held_by(self, blocks: int, chunk_tokens: int, at_most: int, draft_tokens: int = 0) -> int:
        """The longest single sequence that fits in these blocks."""
        needed = partial(self.blocks_needed, chunk_tokens=chunk_tokens, draft_tokens=draft_tokens)
        return bisect.bisect_right(range(1, at_most + 1), blocks, key=needed)


def _count_groups(kinds: list[tuple[int, int]]) -> list[int]:
    """Returns the number of cache groups for each (layer size, layer count), at the largest block that pads little."""
    if not kinds:
        return []
    totals, widest = [size * count for size, count in kinds], max(size for size, _ in kinds)
    rooms = {size * n for size, count in kinds for n in range(1, count + 1)}
    plans = {
        room: [-(-count // (room // size)) for size, count in kinds]
        for room in rooms
        if widest <= room <= max(widest, min(totals))
    }
    waste = {room: room * sum(counts) - sum(totals) for room, counts in plans.items()}
    bearable = max(_MOST_PADDING * sum(totals), min(waste.values()))
    return plans[max(room for room in plans if waste[room] <= bearable)]
