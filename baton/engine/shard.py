"""The weights and the KV pool that one process holds: the whole model's, or one rank's part."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from baton.engine.settings import SCORED_ROWS, EngineSettings
from baton.errors import SetupError, first_line
from baton.kernels.interface import Kernels, Span
from baton.models.checkpoint import Checkpoint, Weights
from baton.models.config import read_model_config
from baton.models.decoder import Decoder, Peers
from baton.models.parts import divide
from baton.models.weight_files import files_stamp

# Finishes a pass and returns its logits. The calling thread does the argument once the pass is under way.
StartedPass = Callable[[Callable[[], None] | None], torch.Tensor]


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def within_gpu_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = "lower free_gpu_memory_fraction or max_num_tokens, or stop what else is using it"
        raise SetupError(f"the GPU has too little free memory; {advice} ({first_line(error)})") from None


class Shard:
    @within_gpu_memory()
    def __init__(
        self,
        settings: EngineSettings,
        kernels: Kernels,
        weights: Weights | None = None,
        rank: int = 0,
        peers: Peers | None = None,
    ) -> None:
        """`weights` stand in for the folder's checkpoint."""
        folder, parallel = Path(settings.model_folder), settings.parallel
        self.kernels = kernels
        self.config = config = read_model_config(folder)
        self.part = part = divide(config, parallel.tensor, parallel.pipeline)[rank]
        self.layout = config.kv_layout(settings.tokens_per_block, settings.kv_dtype)  # of the whole model
        checkpoint = weights or Checkpoint(folder, settings.dtype, rank % parallel.tensor, parallel.tensor)
        name = None if weights else short_hash(files_stamp(folder), config.identity, settings.dtype, part)
        with kernels.sharing(name) if name else contextlib.nullcontext():
            model = Decoder(config, checkpoint, kernels, settings.longest_request(self.layout), part)
        self.digests = checkpoint.digests
        self.cache = kernels.allocate_cache(part.of_layout(self.layout), settings.num_blocks)
        self.max_logit_rows = settings.max_batch_size + SCORED_ROWS
        self.forward = kernels.prepare(
            partial(model.forward, cache=self.cache, peers=peers), settings.max_num_tokens, self.max_logit_rows
        )

    @within_gpu_memory()
    def warm_up(self, num_tokens: int) -> None:
        self.kernels.warm_up(self.forward, self.cache, num_tokens)

    def start(self, spans: Sequence[Span]) -> StartedPass:
        """Passes are finished in the order in which they were started."""
        return partial(self.forward, spans)

    @property
    def progress(self) -> int:
        return self.kernels.progress

    def copy_block(self, source: int, target: int) -> None:
        """As if at once: whatever is written to the source afterwards, the copy does not have."""
        self.kernels.copy_block(self.cache, source, target)

    def expect_writes(self, blocks: range) -> None:
        self.kernels.expect_writes(self.cache, blocks)

    def close(self) -> None:
        """Ends any processes that it started."""
