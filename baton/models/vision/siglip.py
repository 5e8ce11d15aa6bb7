"""SigLIP, which takes square crops of one size: as Idefics3 tiles an image for it, and as Gemma 3 squeezes one."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from baton.models.config import ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.interface import ForwardContext, Loader, Rows
from baton.models.layers.norms import RMSNorm
from baton.models.vision.tower import BlockNames, Tower
from baton.models.vision_config import CHANNELS, CURVES, Image, VisionConfig, pixel_fields

_LANCZOS, _BILINEAR = 1, 2
_LONGEST_EDGE = 4096  # of an image before it is tiled, whatever its processor's keys say
_AROUND, _GLOBAL = "<fake_token_around_image>", "<global-img>"
_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}


@dataclass(frozen=True, kw_only=True)
class SiglipConfig(VisionConfig):
    image_size: int

    def crop_at(self, image: Image, left: int = 0, top: int = 0) -> Image:
        """Returns a crop without the margin that is too narrow for a patch, which the tower never reads."""
        side = self.image_size // self.patch_size * self.patch_size
        return image.crop((left, top, left + side, top + side))

    def squeezed(self, image: Image) -> Image:
        return self.crop_at(image.resize((self.image_size, self.image_size), self.resample))


@dataclass(frozen=True, kw_only=True)
class Idefics3Vision(SiglipConfig):
    placeholder = "<image>"
    processor_keys = "size", "do_image_splitting"

    longest_edge: int = 0
    splits: bool = True

    def with_processor_keys(self, keys: ConfigFile) -> Self:
        keys.only("do_image_splitting", True, False)
        longest_edge = keys.section("size").integer("longest_edge", None if keys.get("size") else self.longest_edge)
        return replace(self, longest_edge=longest_edge, splits=keys.get("do_image_splitting", self.splits) is not False)

    def cut(self, image: Image, is_low_detail: bool) -> list[str | Image]:
        tile, parts = self.image_size, list[str | Image]()
        long, short = self._scaled(max(image.size), min(image.size), is_wide := image.width >= image.height)
        image = image.resize((long, short) if is_wide else (short, long), self.resample)
        if self.splits and not is_low_detail:
            tiled_long, is_wide = math.ceil(long / tile) * tile, image.width >= image.height
            tiled_short = max(1, math.ceil(_short_side(tiled_long, long, short, is_wide) / tile)) * tile
            image = image.resize((tiled_long, tiled_short) if is_wide else (tiled_short, tiled_long), self.resample)
            for row in range(image.height // tile) if tiled_long > tile else ():
                for column in range(image.width // tile):
                    parts += (
                        f"{_AROUND}<row_{row + 1}_col_{column + 1}>",
                        self.crop_at(image, column * tile, row * tile),
                    )
                parts.append("\n")
        return [*parts, ("\n" if parts else "") + _AROUND + _GLOBAL, self.squeezed(image), _AROUND]

    def _scaled(self, long: int, short: int, is_wide: bool) -> tuple[int, int]:
        """Returns the sides of an image that is scaled to `longest_edge`, with an even shorter side."""
        short = _short_side(self.longest_edge, long, short, is_wide)
        long, short = self.longest_edge, max(1, short + short % 2)
        if long > _LONGEST_EDGE:
            return _LONGEST_EDGE, max(1, _short_side(_LONGEST_EDGE, long, short, is_wide))
        return long, short

    def build_tower(self, model: ModelConfig) -> Tower:
        return _Idefics3Tower(model, self)


def _short_side(new_long: int, long: int, short: int, is_wide: bool) -> int:
    """Scales by way of width over height, which rounds as the models' processor does."""
    return int(new_long / (long / short) if is_wide else new_long * (short / long))


@dataclass(frozen=True, kw_only=True)
class Gemma3Vision(SiglipConfig):
    placeholder = "<start_of_image>"
    is_bidirectional = True

    def cut(self, image: Image, is_low_detail: bool) -> list[str | Image]:
        return [f"\n\n{self.placeholder}", self.squeezed(image), "<end_of_image>\n\n"]

    def build_tower(self, model: ModelConfig) -> Tower:
        return _Gemma3Tower(model, self)


def read_idefics3(file: ConfigFile, processor: ConfigFile, model: ModelConfig) -> VisionConfig:
    keys = file.section("vision_config", _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32})
    fields = _siglip_fields(keys, file.integer("scale_factor", 2), model) | pixel_fields(processor, _LANCZOS)
    if processor.section("max_image_size").integer("longest_edge", 364) != fields["image_size"]:
        raise processor.error("max_image_size must be the vision tower's image_size")
    token_id = file.integer("image_token_id", 128257, least=0)
    return Idefics3Vision(token_id=token_id, longest_edge=4 * 364, **fields).with_processor_keys(processor)


def read_gemma3(file: ConfigFile, processor: ConfigFile, model: ModelConfig) -> VisionConfig:
    keys = file.section("vision_config", _DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16})
    side, size = keys.integer("image_size") // keys.integer("patch_size"), processor.section("size")
    merge = max(1, side // math.isqrt(file.integer("mm_tokens_per_image", 256)))
    if not size.integer("height", 224) == size.integer("width", 224) == keys.integer("image_size"):
        raise processor.error("size must be the vision tower's image_size")
    token_id = file.integer("image_token_index", file.get("image_token_id", 262144), least=0)
    return Gemma3Vision(token_id=token_id, **_siglip_fields(keys, merge, model), **pixel_fields(processor, _BILINEAR))


def _siglip_fields(keys: ConfigFile, merge: int, model: ModelConfig) -> dict[str, Any]:
    keys.only("num_channels", CHANNELS)
    sizes = {key: keys.integer(key) for key in ("hidden_size", "intermediate_size", "patch_size", "image_size")}
    side, rest = divmod(sizes["image_size"] // sizes["patch_size"], merge)
    if rest or not side:
        raise keys.error(f"the vision tower's patches do not divide into squares of {merge} by {merge}")
    return sizes | {
        "layers": keys.layer_count("num_hidden_layers"),
        "heads": keys.integer("num_attention_heads"),
        "norm_eps": keys.positive("layer_norm_eps", 1e-6),
        "activation": keys.activation("hidden_act", "gelu_pytorch_tanh", CURVES),
        "merge": merge,
        "most_tokens": side**2,
        "output_size": model.hidden_size,
    }


class _Siglip(Tower):
    names = BlockNames(
        "vision_model.encoder.layers.{}.",
        ("layer_norm1", "layer_norm2"),
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attn.out_proj",
        ("mlp.fc1", "mlp.fc2"),
    )
    final_norm_name, patch_module = "vision_model.post_layernorm", "vision_model.embeddings.patch_embedding"

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return CHANNELS, self.vision.patch_size, self.vision.patch_size

    def load_ends(self, load: Loader) -> None:
        name, config = "vision_model.embeddings.position_embedding.weight", self.config
        self._positions = load.read(name, config.max_positions, config.hidden_size).float().numpy().copy()

    def position_rows(self, rows: np.ndarray, columns: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        return self._positions[rows * grid[1] + columns]


class _Idefics3Tower(_Siglip):
    def load_ends(self, load: Loader) -> None:
        super().load_ends(load)
        outputs = [(self.vision.output_size, range(self.vision.output_size))]
        self._projector = load.matrix(["connector.modality_projection.proj"], self.merged_size, outputs)

    def project(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.ops.linear(x, self._projector)


class _Gemma3Tower(_Siglip):
    @property
    def merged_size(self) -> int:
        return self.vision.hidden_size

    def load_ends(self, load: Loader) -> None:
        super().load_ends(load)
        self._norm = RMSNorm(self.config, "multi_modal_projector.mm_soft_emb_norm", gain_offset=1.0)
        self._norm.load_weights(load)
        weight = load.read(
            "multi_modal_projector.mm_input_projection_weight", self.merged_size, self.vision.output_size
        )
        self._projector = load.kernels.pack(weight.T.contiguous())

    def merged(self, patches: Any) -> Any:
        """Averages a token's patches. They are added in order, each by one IEEE addition, so any device agrees."""
        first, *others = patches.unbind(1)
        return sum(others, first) * (1 / self.vision.token_patches)

    def project(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.ops.linear(self._norm.forward(ctx, x), self._projector)
