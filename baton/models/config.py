"""Finds a checkpoint's family and reads its `config.json`. Nothing here loads torch, so a launcher can plan with it."""

import hashlib
import importlib
import itertools
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from baton.errors import SetupError
from baton.files import read_json_object
from baton.kernels.activation import Activation
from baton.kv_cache.layout import DTYPE_BYTES, KVLayout
from baton.kv_cache.spec import CacheSpec, StateSpec
from baton.models.config_file import ConfigFile
from baton.models.experts_config import ExpertsConfig
from baton.models.identity import family_identity
from baton.models.interface import Model
from baton.models.quantization import ON_LOAD_BITS, read_quantization
from baton.models.recurrent_sizes import RecurrentSizes
from baton.models.rope_config import RopeConfig, short_positions
from baton.models.sentence_files import Pooling
from baton.models.shard import ModelShard
from baton.models.vision_config import NO_TOWER, PROCESSOR_FILES, VisionConfig, read_processor
from baton.models.weights.files import StoredQuantization, WeightNames

Product = Literal["text", "embeddings", "scores"]
C = TypeVar("C", bound="ModelConfig")

_MAX_HEAD_DIM = 512
# Keys that would change any family's mathematics, with the values that change nothing.
_UNSUPPORTED_KEYS: dict[str, tuple[Any, ...]] = {
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "use_bidirectional_attention": (False, "vision"),
    "is_causal": (True,),
    "per_layer_config": ({},),
    "clip_qkv": (0,),
}


@dataclass(frozen=True)
class Family:
    """One architecture: a config reader, a choice of layers and a weight-name map.

    Configs are pickled with their family, so `read_config` and `build` must be module-level functions or classes.
    """

    architecture: str  # as in config.json's `architectures`
    model_type: str  # matched where config.json has no `architectures`
    read_config: Callable[["Family", ConfigFile], "ModelConfig"]
    build: Callable[[Any], Model]  # from `read_config`'s result to a model without weights
    weight_names: WeightNames = field(default_factory=WeightNames)
    defaults: dict[str, Any] = field(default_factory=dict)  # for keys that config.json leaves out
    product: Product = "text"
    text_part_of: str = ""  # a multimodal architecture whose `text_config` is this family
    # Reads that architecture's tower, from config.json, the image processor's keys and the text model's config.
    read_vision: Callable[[ConfigFile, ConfigFile, "ModelConfig"], VisionConfig] | None = None
    reads: tuple[str, ...] = ()  # keys that it honours, and that other families refuse

    def __repr__(self) -> str:
        return family_identity(self.architecture, self.model_type)


class _Bits(NamedTuple):
    """The bits of a weight in memory, with its scales, by where it is."""

    layer: float
    expert: float
    table: float


class Capabilities:
    """A model's traits, which other packages read so that they need not name a family. The defaults suit a decoder."""

    kind: ClassVar[Literal["decoder", "encoder", "encoder-decoder"]] = "decoder"
    start_token: int | None = None  # follows an encoder-decoder's input, and begins its decoder's
    pooling: Pooling | None = None  # how an embedding model's rows become one vector
    squashes_scores: bool = False  # a cross-encoder's score goes through a sigmoid
    experts: ExpertsConfig | None = None
    recurrent: RecurrentSizes | None = None
    predicts_tokens: bool = False  # its files are said to have a layer for multi-token prediction

    @property
    def kv_sources(self) -> Mapping[int, int]:
        """The last layers, if they keep no KV of their own, each with the layer whose KV it reads."""
        return {}


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Capabilities):
    """The settings that all families have. One that needs more subclasses this, since `identity` hashes the repr."""

    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int  # the largest, if layers differ
    max_positions: int
    norm_eps: float
    activation: Activation
    attention_scale: float
    rope: RopeConfig | None = None
    sliding_rope: RopeConfig | None = None
    window: int = 0
    sliding_layers: tuple[int, ...] = ()
    tied_embeddings: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    dtype: str  # of the dense weights
    quantization: StoredQuantization | None = field(default=None, repr=False)  # of the files
    vision: VisionConfig | None = field(default=None, repr=False)
    why_no_vision: str = field(default=NO_TOWER, repr=False)

    def extended(self, kind: type[C], **more: Any) -> C:
        """Returns these settings and `more` as a subclass."""
        return kind(**{each.name: getattr(self, each.name) for each in fields(self)} | more)

    def build_model(self) -> Model:
        return self.family.build(self)

    @property
    def identity(self) -> str:
        """A hash of every setting but the dtype, which is known for sure only where the weights are."""
        return hashlib.sha256(repr(replace(self, dtype="")).encode()).hexdigest()[:16]

    @property
    def whole_shard(self) -> ModelShard:
        """The shard of a rank that holds the whole model."""
        layers, heads, hidden, vocabulary = map(range, (self.layers, self.heads, self.hidden_size, self.vocab_size))
        return ModelShard(layers, heads, self.heads, hidden, vocabulary)

    @cached_property
    def parameters(self) -> int:
        return self.build_model().parameters(self.whole_shard)

    @cached_property
    def active_parameters(self) -> int:
        """The parameters without the experts that a token does not use."""
        return self.parameters - self.layer_parameters(self.whole_shard) + int(self.layer_parameters_used(1))

    def layer_parameters(self, part: ModelShard) -> int:
        """Returns a shard's parameters without the tables that have a row for each token."""
        return replace(self, vocab_size=0).build_model().parameters(replace(part, vocabulary=range(0)))

    def expert_parameters(self, part: ModelShard) -> int:
        if not self.experts:
            return 0
        layers = sum(layer in part.layers for layer in self.experts.layers)
        return layers * self.experts.parameters_a_layer(part, self.hidden_size)

    def layer_parameters_used(self, rows: int) -> float:
        """Returns how many of the layers' parameters a step of so many rows is expected to read."""
        return self._bits_used(rows, _Bits(1, 1, 1))

    def layer_bytes_used(self, rows: int, dtype: str, quantization: str = "") -> float:
        return self._bits_used(rows, self._bits(dtype, quantization)) / 8

    def head_bytes(self, dtype: str, quantization: str = "") -> float:
        return self.vocab_size * self.hidden_size * self._bits(dtype, quantization).table / 8

    def weight_bytes(self, dtype: str, quantization: str = "", part: ModelShard | None = None) -> int:
        """Returns about what a shard's weights take in memory, under the `dtype` and `quantization` keys."""
        part, bits = part or self.whole_shard, self._bits(dtype, quantization)
        in_layers, in_experts = self.layer_parameters(part), self.expert_parameters(part)
        in_tables = self.build_model().parameters(part) - in_layers
        return int((in_layers - in_experts) * bits.layer + in_experts * bits.expert + in_tables * bits.table) // 8

    def _bits_used(self, rows: int, bits: _Bits) -> float:
        in_layers, in_experts = self.layer_parameters(self.whole_shard), self.expert_parameters(self.whole_shard)
        share = self.experts.rule.share_used(rows) if self.experts else 0
        return (in_layers - in_experts) * bits.layer + share * in_experts * bits.expert

    def _bits(self, dtype: str, quantization: str) -> _Bits:
        dense = 8.0 * DTYPE_BYTES[dtype]
        if (stored := self.quantization) and stored.name:
            return _Bits(stored.bits or dense, stored.expert_bits or stored.bits or dense, stored.table_bits or dense)
        layer, table = ON_LOAD_BITS[quantization] if quantization else (dense, dense)
        return _Bits(layer, layer, table)

    @property
    def short_context(self) -> int:
        """The most positions that a request may need and still take LongRoPE's short factors; 0 without LongRoPE."""
        return max(short_positions(self.rope), short_positions(self.sliding_rope))

    def weights_name(self, quantization: str) -> str:
        """Returns how the weights are quantized in memory, or nothing if they are not."""
        return (self.quantization and self.quantization.name) or quantization

    @property
    def product(self) -> Product:
        return self.family.product

    @property
    def output_width(self) -> int:
        """The width of a row that a pass returns."""
        return {"text": self.vocab_size, "embeddings": self.hidden_size, "scores": 1}[self.product]

    @property
    def tensor_names(self) -> list[str]:
        return self.build_model().tensor_names

    @cached_property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return self.build_model().cache_specs

    @property
    def attention_specs(self) -> list[CacheSpec]:
        return [spec for spec in self.cache_specs if not isinstance(spec, StateSpec)]

    @cached_property
    def pair_products(self) -> int:
        """The multiplications with which one token attends to another, in all layers and heads."""
        if not self.cache_specs:
            return 2 * self.layers * self.heads * self.head_dim
        return self.heads * sum(spec.pair_products for spec in self.specs_read)

    @property
    def state_elements(self) -> int:
        """The size of one sequence's recurrent matrices, which are in fp32."""
        sizes = self.recurrent
        return len(sizes.layers) * sizes.value_heads * sizes.key_dim * sizes.value_dim if sizes else 0

    @property
    def specs_read(self) -> list[CacheSpec]:
        """The spec of the KV that each layer attends to."""
        return [self.cache_specs[self.kv_sources.get(layer, layer)] for layer in range(self.layers)]

    @cached_property
    def sliding_share_of_kv(self) -> float:
        if not self.sliding_layers:
            return 0.0
        sizes = [spec.kv_heads * spec.head_elements for spec in self.specs_read]
        return sum(sizes[layer] for layer in self.sliding_layers) / sum(sizes)

    def kv_layout(self, tokens_per_block: int, dtype: str) -> KVLayout:
        return KVLayout(self.cache_specs, tokens_per_block, dtype)


@dataclass(frozen=True, kw_only=True)
class MixtureConfig(ModelConfig):
    experts: ExpertsConfig


def all_families() -> list[Family]:
    """Returns the `FAMILIES` of every file in the `families` package."""
    families = importlib.import_module("baton.models.families")  # by name, since families import this module
    modules = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    return [family for module in modules for family in importlib.import_module(module.name).FAMILIES]


def find_family(keys: dict[str, Any]) -> Family | None:
    name = _architecture(keys)
    return next((f for f in all_families() if name in (f.architecture, f.model_type, f.text_part_of or None)), None)


def read_model_config(folder: Path) -> ModelConfig:
    return parse_model_config(read_json_object(folder / "config.json"), folder)


def parse_model_config(keys: dict[str, Any], folder: Path) -> ModelConfig:
    name, family = _architecture(keys), find_family(keys)
    if family is None:
        supported = ", ".join(family.architecture for family in all_families())
        raise SetupError(f"architecture {name!r} is not supported; supported: {supported} (model at {folder})")
    if name == family.text_part_of and isinstance(keys.get("text_config"), dict):
        # The LM head belongs to the outer model, so `transformers` ties it by the outer key.
        keys = keys | keys["text_config"] | {key: keys[key] for key in keys.keys() & {"tie_word_embeddings"}}
    file = ConfigFile(family.defaults | keys, folder)
    for key in _UNSUPPORTED_KEYS.keys() - set(family.reads):
        file.only(key, *_UNSUPPORTED_KEYS[key])
    quantization = read_quantization(file)
    config = replace(family.read_config(family, file), quantization=quantization)
    if config.dtype not in DTYPE_BYTES:
        raise file.error(f"dtype {config.dtype!r} is not supported; supported: {', '.join(DTYPE_BYTES)}")
    if config.heads % config.kv_heads:
        raise file.error("num_key_value_heads must divide num_attention_heads")
    if config.head_dim % 2 or not 0 < config.head_dim <= _MAX_HEAD_DIM:
        raise file.error(f"head_dim must be even and at most {_MAX_HEAD_DIM}, not {config.head_dim}")
    counts = sorted({config.heads, *(spec.kv_heads for spec in config.attention_specs)})
    if counts[-1] != config.heads or any(more % fewer for fewer, more in itertools.pairwise(counts)):
        raise file.error("the layers' num_key_value_heads must divide each other and num_attention_heads")
    if any(spec.head_dim % 2 for spec in config.attention_specs):
        raise file.error("each layer's head_dim must be even")
    try:
        return replace(config, vision=_read_vision(config, file)) if file.get("vision_config") else config
    except SetupError as error:  # its text can still be served. Clients see the cause, so it has no path
        return replace(config, why_no_vision=str(error).replace(f"{folder}/", ""))


def _read_vision(config: ModelConfig, file: ConfigFile) -> VisionConfig:
    if not config.family.read_vision:
        raise SetupError("its kind of vision tower is not supported")
    if not (processor := read_processor(file)):
        raise SetupError(f"its folder has no {PROCESSOR_FILES[0]}")
    vision = config.family.read_vision(file, processor, config)
    if vision.hidden_size % (2 * vision.heads) or vision.hidden_size // vision.heads > _MAX_HEAD_DIM:
        raise file.error(f"the vision tower's heads must have an even size of at most {_MAX_HEAD_DIM}")
    return vision


def _architecture(keys: dict[str, Any]) -> str:
    named = keys.get("architectures") or keys.get("model_type")
    return str(named[0] if isinstance(named, list) else named)
