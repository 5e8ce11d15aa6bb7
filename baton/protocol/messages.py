"""What routers and workers say to each other.

A request's id on the wire names one attempt at it, so a late message from a worker that was given up matches
nothing. A worker's id names one incarnation, so a restarted worker inherits no lease.
"""

from collections.abc import Callable

from msgspec import Struct, field

from baton.protocol.histogram import Histogram
from baton.protocol.identity import numerics_id_of
from baton.protocol.request import Awaited, BeamStep, CacheLoad, Failure, Generated, PromptOutput, Request, Terms, Token
from baton.protocol.step_costs import StepCosts

# Raise this with any change to the messages or to the layout of a KV block. That has a version on disk too.
PROTOCOL_VERSION = 16

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 10.0  # after this long, a worker frees a router's requests
TRIAL_LEASE = "trial"  # of a read that only tries a link. No request has this id
TRIAL_SECONDS = 10.0  # for the source's answer, and then for the read
RENEWALS_PER_LEASE = 4
TRIAL_MARK = "?"
PIECE_BYTES = 1 << 20  # of an adapter, or of a crop's pixels or embeddings
MAX_ITERATIONS = 1000  # whose statistics a worker keeps


class Message(Struct, tag=True):
    pass


class Peer(Struct, frozen=True):
    """How to reach a worker and read its KV pool."""

    id: str
    host: str
    port: int
    pool: bytes  # its transceiver's own description
    arithmetic_id: str = ""  # see `Welcome`
    is_encrypted: bool = False
    name: str = ""  # as the operator knows it


class Offer(Struct):
    """More of a prompt's KV is ready to be read. The lease has the request's id."""

    request_id: str
    first: int  # the logical blocks of the prompt that it covers
    end: int
    blocks: list[int]  # of their table entries, the ones that the first decode reads; at the end, any state's
    lease_seconds: float


class PrefixSource(Struct, frozen=True):
    """Another worker that has more of a prompt cached, in its pool or its tiers."""

    peer: Peer
    blocks: int  # logical ones, as far as the router knows


class WeightsRef(Struct, frozen=True):
    id: str = ""  # as `Welcome.model_id`
    source: str = ""  # a folder, a GGUF file or a hub id. Empty is the one that each worker started from


class Holdings(Struct):
    """The weights that a worker has, in answer to a `Hold`."""

    number: int = 0  # of that `Hold`
    weights: list[str] = field(default_factory=list)
    trials: dict[str, str] = field(default_factory=dict)  # the id that each trial's checkpoint turned out to have
    problems: dict[str, str] = field(default_factory=dict)  # by id or trial: why it cannot be served
    is_asleep: bool = False
    is_settled: bool = True  # it has nothing left to load or free


class LoraLimits(Struct):
    slots: int
    max_rank: int
    modules: dict[str, tuple[int, int]]  # the outputs and inputs of each that can be adapted


# Over the HTTP port of a `baton serve`.


class Locate(Message):
    pass


class Located(Message):
    port: int  # of its worker; 0 while it has none to offer
    is_encrypted: bool
    model: str = ""  # its name, for a refusal to show


class Describe(Message):
    """Asks for the model's name and files, for a router that was given no model."""


class Described(Message):
    name: str
    folder: str  # where the weights are, on that machine
    keys: dict[str, str]  # of the cluster's file, that say how requests and replies are read
    files: dict[str, bytes]  # all but the weights
    problem: str | None = None  # why there are none
    aliases: tuple[str, ...] = ()  # the model's other names


# Router to worker.


class Hello(Message):
    """Begins a session, under its sender's id. Whatever the router's earlier sessions had on this worker is dropped."""

    router: str
    only_watches: bool = False  # it sends no request, and so has no say in the worker's weights or sleep


class Ping(Message):
    number: int
    commands: int  # sent so far in this session, so that a lost one shows
    iterations: int = 0  # how many of its latest steps the answer is to describe


class TryLink(Message):
    """Read from this worker, and report whether that worked, and how fast."""

    source: Peer


class Goodbye(Message):
    """The router needs nothing more of a worker that is draining."""


class WatchFolder(Message):
    """Report the routing keys of the disk tier. A router asks one worker of each `Welcome.folder_id`."""


class ResetCache(Message):
    number: int
    only_images: bool = False  # the encoded ones


class UseEncoders(Message):
    """The workers that are to encode the images of this router's requests. With none, each worker does so itself."""

    encoders: list[Peer]


class PixelPiece(Message):
    """Answers one of `Report.pixel_reads`. It has a connection of its own, and is not counted as a command."""

    crop_id: str
    offset: int
    data: bytes


class Hold(Message):
    """All the versions of the weights that the router needs. A worker keeps what any of its routers needs.

    Until a session's first, that is all that `Welcome.holdings` lists.
    """

    number: int
    weights: dict[str, str]  # sources by id, or by a name that begins with `TRIAL_MARK` where the id is not yet known
    is_asleep: bool = False


class AdapterPiece(Message):
    """Answers one of `Report.adapter_reads`. `size` is 0 if the router no longer has the adapter."""

    id: str
    offset: int
    size: int
    data: bytes


class Generate(Message):
    """Run both phases here, continuing after the tokens generated so far."""

    request: Request
    generated: Generated
    terms: Terms
    prefix_source: PrefixSource | None = None


class Reserve(Message):
    """Make room for a request that another worker will prefill. Only a lone choice may have tokens already."""

    request: Request
    generated: Generated
    terms: Terms
    tail_tokens: int = 0  # at the prompt's end, which this worker computes itself


class Prefill(Message):
    request: Request
    generated: Generated
    terms: Terms
    reader: str  # the worker that its KV is leased to
    held: int  # logical blocks that the reader has in its own cache
    is_head: bool = False  # the prompt is only the start of the reader's, and the token just signals its end
    prefix_source: PrefixSource | None = None


class Pull(Message):
    offer: Offer
    source: Peer


class Decode(Message):
    """Start decoding: the context phase is over, and `generated` has all the tokens so far."""

    request_id: str
    generated: Generated
    beam_step: BeamStep | None = None


class Cancel(Message):
    request_id: str
    choice: int | None = None  # None: all of it


# Worker to router.


class Welcome(Message):
    pid: int
    config_id: str  # these two a router can work out too, without the weights
    tokenizer_id: str
    model_id: str  # a hash of the weights that it started with, their config and their dtype
    numerics_id: str  # that, the KV dtype, the kernel family and the numerics version
    kv_dtype: str
    tokens_per_block: int
    transport: str
    pool: bytes
    max_seq_len: int  # prompt and output together, within the pool's size too
    pool_blocks: int
    max_num_tokens: int
    max_batch_size: int
    reuses_blocks: bool
    advertised_address: str | None = None
    is_nixl_only: bool = False  # `backend: nixl`. The other back ends can all read each other over ZMQ
    block_groups: int = 1  # the pool's blocks that one logical block keeps
    pools: int = 1  # each of `pool_blocks`. A request's blocks are all in one
    max_draft_tokens: int = 0
    has_gaps: bool = False  # a hit needs no earlier routing key: the model has a recurrent state, or only windows
    folder_id: str = ""  # equal for workers that can load the same blocks from disk; empty without that tier
    shares_prefixes: bool = False  # with its peers, in both directions
    costs: StepCosts | None = None  # an encoder has none
    cores_id: str = ""  # equal for workers that take cores from each other
    kernel_family: str = ""
    numerics_version: int = 0
    holdings: Holdings = field(default_factory=Holdings)
    lora: LoraLimits | None = None
    adapters: list[str] = field(default_factory=list)  # the ids of those in its slots

    def numerics_id_for(self, weights_id: str) -> str:
        if weights_id in ("", self.model_id):
            return self.numerics_id
        return numerics_id_of(weights_id, self.kv_dtype, self.kernel_family, self.numerics_version)

    @property
    def arithmetic_id(self) -> str:
        """Equal for workers that give the same bits from the same weights."""
        return f"{self.kernel_family} {self.numerics_version}" if self.kernel_family else ""

    @property
    def pool_tokens(self) -> int:
        return self.pools * self.pool_blocks * self.tokens_per_block // self.block_groups


class SourceLoad(Struct):
    """The counts of one place that cache hits come from. Only a tier saves."""

    hit_tokens: int = 0
    loaded_bytes: int = 0
    used_bytes: int = 0
    max_bytes: int = 0
    saved_blocks: int = 0
    skipped_blocks: int = 0
    is_saving: bool = False
    faults: dict[str, int] = field(default_factory=dict)  # by kind


class Load(Struct):
    active_requests: int = 0
    used_blocks: int = 0
    total_blocks: int = 0
    progress: int = 0
    prompt_tokens_computed: int = 0
    tokens_generated: int = 0
    blocks_received: int = 0
    recomputed_requests: int = 0
    cached_blocks: int = 0
    pauses: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    overlapped_steps: int = 0  # planned while the one before ran
    bad_frames: int = 0
    closed_links: int = 0  # connections to its port that have ended
    queued_requests: int = 0
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    bytes_received: int = 0
    adapter_loads: int = 0
    crops_encoded: int = 0  # of images, by this worker's own tower
    crops_received: int = 0  # from encoder workers
    crop_cache_hits: int = 0
    pixel_bytes_received: int = 0
    cache_tiers: dict[str, SourceLoad] = field(default_factory=dict)


class Timings(Struct):
    queue: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    iteration: Histogram = field(default_factory=Histogram)
    transfer: Histogram = field(default_factory=Histogram)


class Iteration(Struct, array_like=True, gc=False):
    """The statistics of one step. The counts of requests and blocks are those at its end."""

    iter: int
    timestamp: float  # of its start
    seconds: float
    num_active_requests: int
    num_queued_requests: int
    num_context_requests: int = 0
    num_context_tokens: int = 0
    num_generation_sequences: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    used_blocks: int = 0
    cached_blocks: int = 0


class RequestNote(Struct, tag=True, array_like=True, gc=False):
    """An event for a request's timeline. Times are on the worker's clock."""

    request_id: str


class Began(RequestNote):
    """The request's first step on this worker has begun."""

    at: float
    cached_tokens: int
    loads: list[CacheLoad] = field(default_factory=list)


class Pulled(RequestNote):
    times: tuple[float, float] | None  # the first read's start and the last one's end
    seconds: float  # of those, with a read under way
    bytes: int
    has_kv: bool  # or it is computed again


class Drafted(RequestNote):
    tokens: int
    accepted: int


class Waiting(RequestNote):
    at: float
    awaits: Awaited | None  # None: it waits no longer


class Stalled(RequestNote):
    """The request's token came from a step that also computed other requests' prompts."""

    seconds: float


Note = Began | Pulled | Drafted | Waiting | Stalled


class Status(Message):
    ping: int
    load: Load
    reports: int  # sent so far in this session
    clock: float = 0.0  # the worker's
    timings: Timings | None = None
    iterations: list[Iteration] = field(default_factory=list)
    costs: StepCosts | None = None
    load_costs: dict[str, float] = field(default_factory=dict)  # by source: loading a token, over computing it
    expert_load: dict[int, list[int]] = field(default_factory=dict)  # by layer: the tokens that chose each expert
    live_requests: dict[str, int] = field(default_factory=dict)  # of all routers, by what they await, or by ""


class Unregistered(Message):
    """The session is over: it has expired, or a command of it went missing."""


class LinkResult(Struct, frozen=True):
    """What came of a `TryLink`."""

    problem: str | None = None  # why the source cannot be read
    bytes_per_second: float = 0.0
    why_slow: str | None = None  # the likely cause, if the rate is too low for the reader's device


class Report(Message):
    """All that one turn of a worker's loop has for one router. Its lists are read in this order."""

    number: int = 0  # from 1 in each session
    is_draining: bool = False
    clock: float = 0.0  # the worker's, where there are notes
    notes: list[Note] = field(default_factory=list)
    cache: dict[bytes, bool] = field(default_factory=dict)  # routing keys, and whether each is now in its memory
    folder: dict[bytes, bool] = field(default_factory=dict)  # likewise on disk, after `WatchFolder`
    refused: list[Failure] = field(default_factory=list)  # never begun; another worker might take them
    declined: list[str] = field(default_factory=list)  # prefills, left to their generation workers
    evicted: list[str] = field(default_factory=list)  # batch requests that it dropped, to make room for others
    reserved: list[tuple[str, int]] = field(default_factory=list)  # each request, with `Prefill.held`
    offers: list[Offer] = field(default_factory=list)
    under_way: list[str] = field(default_factory=list)  # it has sampled for them, and needs no other worker
    prompts: list[PromptOutput] = field(default_factory=list)
    beam_steps: list[BeamStep] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    links: dict[str, LinkResult] = field(default_factory=dict)  # for each source that was tried
    resets: dict[int, str | None] = field(default_factory=dict)  # what went wrong in each `ResetCache` that ended
    holdings: Holdings | None = None
    adapters: list[str] | None = None  # those in its slots, if they have changed
    adapter_reads: dict[str, int] = field(default_factory=dict)  # by id: the offset of the piece that it needs next
    pixel_reads: dict[str, int] = field(default_factory=dict)  # likewise, by crop id


# A worker that reads KV to the one that has it, and its answers.


class AskPrefix(Message):
    """Asks for a lease on what is cached of a prompt, from logical block `first` on. `Lapsed` refuses."""

    request: Request  # the lease has its id
    first: int


class PrefixOffered(Message):
    offer: Offer


class Renew(Message):
    request_id: str


class Confirm(Message):
    """Asks, once every read has ended, whether the lease held all along. The source then frees the blocks."""

    request_id: str


class Release(Message):
    request_id: str


class Confirmed(Message):
    request_id: str


class Lapsed(Message):
    request_id: str


# A worker that prefills an image to an encoder worker, and its answer.


class AskEmbeddings(Message):
    """Asks for the embeddings of the request's only crop. The encoder keeps at it while this is repeated."""

    request: Request
    router: str  # which has the pixels
    offset: int


class EmbeddingPiece(Message):
    request_id: str
    offset: int
    data: bytes | None  # empty while the crop is being encoded; None is a refusal


# The ZMQ transceiver's own link.


class ByteRegion(Struct, frozen=True):
    """The same range of bytes in each of some consecutive layers of a block."""

    block_bytes: int
    layer_bytes: int
    first_layer: int
    layers: int
    first_byte: int
    bytes: int


class ReadBlocks(Message):
    number: int
    source: str
    lease: str
    first_block: int
    count: int
    region: ByteRegion | None = None  # of each block; None is all of it


class BlockData(Message):
    """Answers `ReadBlocks`. The bytes follow in a second frame, which is empty if they were refused."""

    number: int


Reply = Callable[[Message], None]
Submission = Generate | Reserve | Prefill
LeaseMessage = Renew | Confirm | Release
AnyMessage = (
    Locate | Located | Describe | Described | Hello | Ping | TryLink | Goodbye | Submission | Pull | Decode | Cancel
    | Welcome | Status | Unregistered | Report | LeaseMessage | Confirmed | Lapsed | ReadBlocks | BlockData
    | WatchFolder | ResetCache | AskPrefix | PrefixOffered | Hold | AdapterPiece | UseEncoders | PixelPiece
    | AskEmbeddings | EmbeddingPiece
)  # fmt: skip
