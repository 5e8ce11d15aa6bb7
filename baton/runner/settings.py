"""An engine's settings, with every default already resolved."""

import os
from dataclasses import dataclass, field
from typing import Literal

from baton.kv_cache.layout import KVLayout

SCORED_ROWS = 128  # most prompt positions and drafts in a step that get logits, at 4 bytes a vocabulary entry
DRAFTED_STATES = 16  # sequences that a draft model keeps a recurrent state for; a larger batch gains little from drafts
HEADS = "Eagle3", "MTP"


def is_interpreted() -> bool:
    """Whether Triton's interpreter stands in for a GPU. It reads the variable as Triton does, without importing it."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "y", "on", "yes", "true")


@dataclass(frozen=True)
class DeviceSettings:
    gpu: int | None = None  # among the visible ones; None is the CPU
    uses_reference: bool = False  # the plain torch kernels
    graph_sizes: tuple[int, ...] = ()  # rows of each CUDA graph
    pads_graphs: bool = True  # a batch may be padded to the next size
    other_gpus: tuple[int, ...] = ()  # of the ranks after the first
    numa_nodes: tuple[int, ...] = ()  # whose cores and memory each of several ranks on a CPU keeps to


@dataclass(frozen=True)
class ParallelSettings:
    """How one instance's model is divided. Its ranks are processes, which its worker starts."""

    tensor: int = 1
    pipeline: int = 1
    expert: int = 1  # the groups of a stage's ranks that each hold their own experts
    attention_dp: bool = False  # a stage's ranks each run attention for their own requests, and not their own heads

    @property
    def kv_ranks(self) -> int:
        """How many pools hold different requests."""
        return self.tensor if self.attention_dp else 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def leader(self) -> int:
        """The rank that has the engine: the first of the last stage, where the logits come out."""
        return self.ranks - self.tensor


@dataclass(frozen=True)
class NodeSettings:
    """The machines that one instance spans. Each has an equal run of its ranks."""

    count: int = 1
    address: str = ""  # at which the others reach this one
    key: str = field(default="", repr=False)  # hex; it authenticates and encrypts the links between them
    agents: dict[int, tuple[str, int]] = field(default_factory=dict)  # by node: where its ranks are started
    silence_seconds: float = 8.0  # after which a node counts as lost


@dataclass(frozen=True)
class SpeculationSettings:
    drafter: Literal["NGram", "DraftTarget", "Eagle3", "MTP"]
    max_draft_tokens: int
    model_folder: str = ""
    max_ngram_tokens: int = 4
    adapts: bool = True  # otherwise every draft is as long as it can be

    @property
    def has_head(self) -> bool:
        """Whether the drafter reads the target's hidden states, and keeps KV of its own beside the target's."""
        return self.drafter in HEADS


@dataclass(frozen=True)
class TierSettings:
    """Where a worker finds cached KV outside its pool."""

    host_bytes: int = 0  # of all its ranks together
    disk_path: str = ""
    disk_bytes: int = 0  # of the whole folder, whoever writes there
    uses_peers: bool = True
    always_loads: bool = False  # even where computing would be faster

    @property
    def has_stores(self) -> bool:
        return bool(self.host_bytes or self.disk_path)


@dataclass(frozen=True)
class LoraSettings:
    slots: int = 8  # adapters that a worker holds at once
    max_rank: int = 64


@dataclass(frozen=True)
class DebugSettings:
    folder: str
    tensor_names: tuple[str, ...] = ()  # glob patterns
    dumped_iterations: tuple[int, ...] = ()
    profiles: bool = False
    profiled_iterations: tuple[int, ...] | None = None  # None is all


@dataclass(frozen=True)
class EngineSettings:
    model_folder: str
    tokenizer_folder: str
    dtype: str
    kv_dtype: str
    tokens_per_block: int
    num_blocks: int  # of one pool
    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int
    first_weights: str = ""  # a checkpoint to start on, in place of the tensors in `model_folder`
    first_weights_source: str = ""  # what it was found by, which another node resolves for itself
    quantization: str = ""  # applied to a dense checkpoint as it loads
    overcommits: bool = True  # MAX_UTILIZATION
    reuses_blocks: bool = True
    reuses_partial_blocks: bool = True
    max_cached_prompts: int | None = None
    state_snapshot_fraction: float = 0.5  # the most of a pool that cached recurrent states may take
    state_snapshot_interval: int = 256  # tokens of a prompt; 0 takes none but the likeliest
    tiers: TierSettings = TierSettings()
    max_prompt_table_rows: int | None = None  # of one request
    takes_images: bool = True  # if the model has a vision tower
    encoder_cache_bytes: int = 256 << 20  # of the embeddings of images that no request is using
    logits_processors: dict[str, str] = field(default_factory=dict)  # import paths by name
    device: DeviceSettings = DeviceSettings()
    parallel: ParallelSettings = ParallelSettings()
    nodes: NodeSettings = field(default_factory=NodeSettings)
    speculation: SpeculationSettings | None = None
    lora: LoraSettings | None = None
    overlaps: bool = False  # a step of decodes is planned while the one before it runs
    debug: DebugSettings | None = None

    @property
    def max_draft_tokens(self) -> int:
        return self.speculation.max_draft_tokens if self.speculation else 0

    @property
    def ranks_per_node(self) -> int:
        return self.parallel.ranks // self.nodes.count

    @property
    def uses_nccl(self) -> bool:
        """NCCL refuses two ranks on one card. Those go through the host."""
        device = self.device
        return device.gpu is not None and len({device.gpu, *device.other_gpus}) == self.ranks_per_node

    def ranks_beside(self, rank: int) -> range:
        """Returns the ranks on this rank's node, itself among them."""
        first = rank - rank % self.ranks_per_node
        return range(first, first + self.ranks_per_node)

    def blocks_of(self, kv_rank: int) -> range:
        """Returns the numbers that one pool's blocks have in the instance."""
        return range(kv_rank * self.num_blocks, (kv_rank + 1) * self.num_blocks)

    def most_snapshots(self, layout: KVLayout) -> int:
        """Returns how many recurrent states one pool may cache."""
        return int(self.reuses_blocks * self.state_snapshot_fraction * self.num_blocks) // layout.state_blocks()

    def longest_request(self, layout: KVLayout) -> int:
        """Returns the most tokens of a prompt and its output together. An encoder's answer counts as one token."""
        if not layout.specs:
            return min(self.max_seq_len, self.max_num_tokens) + 1
        return layout.tokens_held_by(self.num_blocks, self.max_num_tokens, self.max_seq_len, self.max_draft_tokens)
