"""Resolves each worker's `speculative_config` against the model."""

from dataclasses import dataclass
from pathlib import Path

from baton.config.schema import EXPERT_KEYS, ClusterConfig, WorkerConfig, validate
from baton.config.speculation_keys import SpeculativeConfig
from baton.errors import SetupError
from baton.kv_cache.layout import DTYPE_BYTES, KVLayout
from baton.models.config import ModelConfig, read_model_config
from baton.models.heads.config import HeadConfig, read_head_config
from baton.models.locate import locate_draft_head, locate_model
from baton.router.settings import Role
from baton.runner.settings import DRAFTED_STATES, HEADS, SpeculationSettings
from baton.text.tokenizer import Tokenizer

_ENCODER_POOL_TOKENS = 4096  # it keeps no KV, but its start-up trials and each job take a block


@dataclass(frozen=True)
class PlannedDrafter:
    settings: SpeculationSettings
    model: ModelConfig | HeadConfig | None = None

    def weight_bytes(self, dtype: str, quantization: str) -> int:
        if isinstance(self.model, ModelConfig):
            return self.model.weight_bytes(dtype, quantization)
        return self.model.parameters * DTYPE_BYTES[dtype] if self.model else 0

    def state_bytes(self, target: KVLayout, max_batch_size: int) -> int:
        if not isinstance(self.model, ModelConfig):
            return 0
        own = self.model.kv_layout(target.tokens_per_block, target.dtype)
        return min(DRAFTED_STATES, max_batch_size) * own.state_blocks(self.settings.max_draft_tokens) * own.block_bytes

    def bytes_per_block(self, target: KVLayout) -> int:
        """The drafter's KV bytes for each block of the target's pool."""
        if isinstance(self.model, ModelConfig):
            own = self.model.kv_layout(target.tokens_per_block, target.dtype)
            return -(-own.block_bytes * own.groups // target.groups)
        return self.model.kv_layout(target).block_bytes if self.model else 0


def worker_keys(config: ClusterConfig, role: Role) -> WorkerConfig:
    """Returns a role's merged keys. Context workers get the generation side's draft head, but no draft model."""
    keys = config.groups_by_role[role].over(config)
    if config.takes_lora:
        keys = keys.model_copy(update={"enable_lora": True})
    if role is Role.GENERATION:
        return keys
    if role is Role.ENCODER:
        return _for_encoding(keys)
    own, theirs = keys.speculative_config, config.generation_servers.over(config).speculative_config
    is_its_own = "speculative_config" in config.context_servers.model_fields_set
    if theirs and theirs.decoding_type in HEADS:
        if own and (own.decoding_type, own.speculative_model) == (theirs.decoding_type, theirs.speculative_model):
            return keys
        if is_its_own and config.context_servers.size:
            raise SetupError(
                f"context_servers must have the {theirs.decoding_type} head of generation_servers, to prefill it"
            )
        return keys.model_copy(update={"speculative_config": theirs})
    if own and own.decoding_type == "DraftTarget" and not (is_its_own or config.lend_idle_workers):
        return keys.model_copy(update={"speculative_config": None})
    return keys


def _for_encoding(keys: WorkerConfig) -> WorkerConfig:
    """Leaves out what an encoder worker would inherit and never use."""
    kept = keys.kv_cache_config.model_dump(exclude_unset=True, include={"dtype", "tokens_per_block"})
    unused = {
        "tensor_parallel_size",
        "pipeline_parallel_size",
        "num_nodes",
        "enable_attention_dp",
        "speculative_config",
        "max_seq_len",
        *EXPERT_KEYS,
    }
    cache = {"kv_cache_config": kept | {"max_tokens": _ENCODER_POOL_TOKENS, "enable_block_reuse": False}}
    return validate(WorkerConfig, keys.model_dump(exclude_unset=True, exclude=unused) | cache, "encoder_servers", set())


def fetch_drafters(workers: list[WorkerConfig]) -> None:
    for keys in filter(None, (worker.speculative_config for worker in workers)):
        _locate(keys, with_weights=True)


def plan_drafters(
    workers: list[WorkerConfig], model: ModelConfig, folder: Path, tokenizer_folder: Path
) -> list[PlannedDrafter | None]:
    planned: dict[str, PlannedDrafter] = {}
    for keys in filter(None, (worker.speculative_config for worker in workers)):
        if repr(keys) not in planned:
            planned[repr(keys)] = _plan(keys, model, folder, tokenizer_folder)
    return [planned.get(repr(worker.speculative_config)) for worker in workers]


def _plan(keys: SpeculativeConfig, model: ModelConfig, folder: Path, tokenizer_folder: Path) -> PlannedDrafter:
    if model.kind == "encoder":
        raise SetupError("speculative_config is for models that generate, and this one is an encoder")
    if model.kind != "decoder" and keys.decoding_type != "NGram":
        raise SetupError(f"an encoder-decoder model takes NGram drafts only, not {keys.decoding_type}")
    place = _locate(keys, with_weights=False)
    ngram_tokens = keys.max_matching_ngram_size or SpeculationSettings.max_ngram_tokens
    settings = SpeculationSettings(
        keys.decoding_type, keys.draft_tokens, str(place or ""), ngram_tokens, keys.adaptive_draft_len
    )
    if settings.has_head:
        return PlannedDrafter(settings, read_head_config(keys.decoding_type, place or folder, model))
    if place is None:
        return PlannedDrafter(settings)
    draft, ours = read_model_config(place), Tokenizer(tokenizer_folder, folder).token_bytes
    if draft.kind != "decoder":
        raise SetupError(f"the draft model {keys.speculative_model!r} is an {draft.kind}, and must be a decoder")
    if Tokenizer(place).token_bytes != ours or draft.vocab_size < min(len(ours), model.vocab_size):
        raise SetupError(f"the draft model {keys.speculative_model!r} does not have the tokenizer of the served model")
    return PlannedDrafter(settings, draft)


def _locate(keys: SpeculativeConfig, with_weights: bool) -> Path | None:
    if not keys.speculative_model:
        return None
    return (locate_draft_head if keys.decoding_type == "Eagle3" else locate_model)(keys.speculative_model, with_weights)
