"""Qwen3.5's vision tower, which takes a whole image at about its own size, and gives its tokens positions on a grid."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from baton.models.config import ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.interface import ForwardContext, Loader, Rows
from baton.models.rope_config import ExtendedRope, RopeConfig
from baton.models.vision.tower import BlockNames, Tower
from baton.models.vision_config import CHANNELS, CURVES, Image, VisionConfig, pixel_fields

_BICUBIC = 3
_TIME, _HEIGHT, _WIDTH = range(3)
_LOW_DETAIL_PIXELS = 512 * 512
_START, _END = "<|vision_start|>", "<|vision_end|>"
_DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


@dataclass(frozen=True, kw_only=True)
class QwenVision(VisionConfig):
    placeholder = f"{_START}<|image_pad|>{_END}"
    processor_keys = "size", "min_pixels", "max_pixels"

    frames: int  # of a patch. An image is a film that stands still
    table_side: int  # of the position embeddings, which are stretched over a crop
    rope_theta: float
    min_pixels: int = 56 * 56
    max_pixels: int = 28 * 28 * 1280

    def with_processor_keys(self, keys: ConfigFile) -> Self:
        size = keys.section("size")
        least = keys.integer("min_pixels", size.integer("shortest_edge", self.min_pixels))
        most = keys.integer("max_pixels", size.integer("longest_edge", self.max_pixels), least=self.token_side**2)
        if self.most_tokens and most // self.token_side**2 > self.most_tokens:
            raise keys.error(f"the workers have room for a max_pixels of {self.most_tokens * self.token_side**2}")
        return replace(self, min_pixels=min(least, most), max_pixels=most)

    def cut(self, image: Image, is_low_detail: bool) -> list[str | Image]:
        most = min(self.max_pixels, _LOW_DETAIL_PIXELS) if is_low_detail else self.max_pixels
        (width, height), side = image.size, self.token_side
        columns, rows = round(width / side), round(height / side)
        if rows * columns * side**2 > most:
            shrink = math.sqrt(height * width / most)
            columns, rows = (max(1, math.floor(each / shrink / side)) for each in image.size)
        elif rows * columns * side**2 < (least := min(self.min_pixels, most)):
            stretch = math.sqrt(least / (height * width))
            columns, rows = (math.ceil(each * stretch / side) for each in image.size)
        # A sliver's short side was rounded up to a token, which may have taken it past the tower's limit.
        columns, rows = (min(each, self.most_tokens // min(rows, columns)) for each in (columns, rows))
        return [_START, image.resize((columns * side, rows * side), self.resample), _END]

    def build_tower(self, model: ModelConfig) -> Tower:
        return _QwenTower(model, self)


def read_vision(file: ConfigFile, processor: ConfigFile, model: ModelConfig) -> VisionConfig:
    keys = file.section("vision_config", _DEFAULTS)
    keys.only("in_channels", CHANNELS)
    keys.only("deepstack_visual_indexes", [])
    keys.only("out_hidden_size", model.hidden_size)
    if keys.integer("hidden_size") % (4 * keys.integer("num_heads")):
        raise file.error("the vision tower's heads must have a size that 4 divides")
    vision = QwenVision(
        token_id=file.integer("image_token_id", 248056, least=0),
        hidden_size=keys.integer("hidden_size"),
        intermediate_size=keys.integer("intermediate_size"),
        layers=keys.layer_count("depth"),
        heads=keys.integer("num_heads"),
        norm_eps=1e-6,
        activation=keys.activation("hidden_act", "gelu_pytorch_tanh", CURVES),
        patch_size=keys.integer("patch_size"),
        merge=keys.integer("spatial_merge_size", 2),
        most_tokens=0,
        output_size=model.hidden_size,
        rope_axes=_rope_axes(file, model),
        frames=keys.integer("temporal_patch_size", 2),
        table_side=math.isqrt(keys.integer("num_position_embeddings", 2304)),
        rope_theta=keys.section("rope_parameters").positive("rope_theta", 10000),
        **pixel_fields(replace(processor, keys=_CLIP | processor.keys), _BICUBIC),
    ).with_processor_keys(processor)
    for key, size in {"patch_size": vision.patch_size, "merge_size": vision.merge}.items():
        processor.only(key, size)
    # An image that is stretched to `min_pixels` has each side rounded up.
    return replace(vision, most_tokens=max(vision.max_pixels, 4 * vision.min_pixels) // vision.token_side**2)


def _rope_axes(file: ConfigFile, model: ModelConfig) -> tuple[int, ...]:
    """The pairs take the three axes in turn, while height and width have pairs left."""
    rope = file.section("rope_scaling" if file.get("rope_scaling") else "rope_parameters")
    rope.only("mrope_interleaved", True)
    if len(counts := rope.integers("mrope_section") or [11, 11, 10]) != 3:
        raise file.error("mrope_section must be three numbers")
    is_partial = isinstance(model.rope, ExtendedRope) and model.rope.type != "proportional"
    pairs = getattr(model.rope, "pairs", 0) if is_partial else model.head_dim // 2
    return tuple(pair % 3 if pair < 3 * counts[pair % 3] else _TIME for pair in range(pairs))


class _QwenTower(Tower):
    names = BlockNames(
        "visual.blocks.{}.", ("norm1", "norm2"), ("attn.qkv",), "attn.proj", ("mlp.linear_fc1", "mlp.linear_fc2")
    )
    final_norm_name, patch_module = "visual.merger.norm", "visual.patch_embed.proj"
    vision: QwenVision

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return CHANNELS, self.vision.frames, self.vision.patch_size, self.vision.patch_size

    def rotary(self, load: Loader) -> Any:
        """Half of the pairs turn by a patch's row, and half by its column, at the same frequencies."""
        pairs = self.config.head_dim // 4
        half = load.rotary(RopeConfig(self.vision.rope_theta), 2 * pairs)
        axes = load.place(np.array([_HEIGHT] * pairs + [_WIDTH] * pairs, np.int64))
        return replace(half, cos=half.cos.repeat(1, 2), sin=half.sin.repeat(1, 2), axes=axes)

    def load_ends(self, load: Loader) -> None:
        vision, merged = self.vision, self.merged_size
        table = load.read("visual.pos_embed.weight", vision.table_side**2, vision.hidden_size)
        self._positions = table.float().numpy().reshape(vision.table_side, vision.table_side, -1).copy()
        self._up, self._down = (
            load.matrix([f"visual.merger.{name}"], merged, [(outputs, range(outputs))], has_bias=True)
            for name, outputs in (("linear_fc1", merged), ("linear_fc2", vision.output_size))
        )

    def position_rows(self, rows: np.ndarray, columns: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        """Interpolates the table's four nearest rows, by plain IEEE operations in a fixed order."""
        total = np.zeros((len(rows), self.vision.hidden_size), np.float32)
        for row, row_weight in self._neighbours(rows, grid[0]):
            for column, column_weight in self._neighbours(columns, grid[1]):
                total += self._positions[row, column] * (row_weight * column_weight)[:, None]
        return total

    def _neighbours(self, places: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        last = self.vision.table_side - 1
        exact = places.astype(np.float32) * np.float32(last) / np.float32(max(1, count - 1))
        below, past = exact.astype(np.int64), exact - np.floor(exact)
        return [(below, 1 - past), (np.minimum(below + 1, last), past)]

    def project(self, ctx: ForwardContext, x: Rows) -> Rows:
        return ctx.ops.linear(ctx.ops.activated_linear(x, self._up, "gelu"), self._down)
