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
from baton.models.eagle_config import read_eagle_config
from baton.models.parts import divide
from baton.models.weight_files import files_stamp

# Finishes a pass and returns its logits. The calling thread does the argument once the pass is under way.
StartedPass = Callable[[Callable[[], None] | None], torch.Tensor]
Copies = Sequence[tuple[int, int]]  # of blocks, from and to, before a pass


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
            model = Decoder(
                config, checkpoint, kernels, settings.longest_request(self.layout), part, settings.max_num_tokens
            )
        self.incoming = model.incoming
        self.digests = checkpoint.digests
        self.cache = kernels.allocate_cache(part.of_layout(self.layout), settings.num_blocks)
        self.max_logit_rows = settings.max_batch_size + SCORED_ROWS
        self.embedding = model.embedding if len(part.hidden) == config.hidden_size and 0 in part.layers else None
        speculation = settings.speculation
        is_tapped = speculation and speculation.drafter == "Eagle3"
        tapped = (
            read_eagle_config(Path(speculation.model_folder), config).tapped_layers if speculation and is_tapped else ()
        )
        # The residual stream as it enters those layers, side by side, for each row of the last pass.
        self.features = kernels.place(torch.zeros(settings.max_num_tokens, len(tapped) * config.hidden_size))
        self.step_features = self.features  # of the last step, which a pipeline cuts into several passes
        taps = dict(zip(tapped, self.features.split(config.hidden_size, 1), strict=False))
        self.forward = kernels.prepare(
            partial(model.forward, cache=self.cache, peers=peers, taps=taps),
            settings.max_num_tokens,
            self.max_logit_rows,
        )

    @within_gpu_memory()
    def warm_up(self, num_tokens: int) -> None:
        self.kernels.warm_up(self.forward, self.cache, num_tokens)

    def start(self, spans: Sequence[Span], copies: Copies = ()) -> StartedPass:
        """Passes are finished in the order in which they were started."""
        for source, target in copies:
            self.kernels.copy_block(self.cache, source, target)
        return partial(self.forward, spans)

    @property
    def progress(self) -> int:
        return self.kernels.progress

    def expect_writes(self, blocks: range) -> None:
        self.kernels.expect_writes(self.cache, blocks)

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Ends any processes that it started."""
