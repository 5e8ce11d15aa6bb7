"""A vision tower's sizes, and the rules that turn an image into its input. It imports neither torch nor Pillow."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from baton.files import read_json_object
from baton.kernels.activation import Activation
from baton.models.config_file import ConfigFile

if TYPE_CHECKING:
    from PIL.Image import Image
else:
    Image = Any

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
CHANNELS = 3
CURVES: dict[str, Activation] = {"gelu": "gelu", "gelu_new": "gelu_new", "gelu_pytorch_tanh": "gelu_new"}
NO_TOWER = "it has no vision tower"
_LEAST_SLICE_PATCHES = 16  # fewer would only wait for a layer's weights
_MOST_RESAMPLE = 5  # of Pillow's filters


@dataclass(frozen=True, kw_only=True)
class VisionConfig(ABC):
    """A vision transformer, each of whose tokens comes from a square of `merge` by `merge` patches."""

    placeholder: ClassVar[str]  # what the chat template writes for an image
    processor_keys: ClassVar[tuple[str, ...]] = ()  # those that `mm_processor_kwargs` may set
    is_bidirectional: ClassVar[bool] = False  # in the language model, a crop's tokens all see each other

    token_id: int  # in a prompt, at each position that a crop's embeddings fill
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    norm_eps: float
    activation: Activation
    patch_size: int
    merge: int
    most_tokens: int  # of one crop
    output_size: int
    resample: int
    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rope_axes: tuple[int, ...] = ()  # if the language model's RoPE has axes: that of each pair

    @abstractmethod
    def cut(self, image: Image, is_low_detail: bool) -> list[str | Image]:
        """Returns what replaces an RGB image's `placeholder`: texts, and crops whose sides are whole tokens."""

    @abstractmethod
    def build_tower(self, model: Any) -> Any:
        """Returns the `Tower` of the model that has this `ModelConfig`, without weights."""

    def with_processor_keys(self, keys: ConfigFile) -> Self:
        """Returns this config under the `processor_keys` that are given."""
        return self

    @property
    def stages(self) -> int:
        """The passes that each token of a crop takes: the patch embedding, each layer, and the projector."""
        return self.layers + 2

    @property
    def token_patches(self) -> int:
        return self.merge**2

    @property
    def token_side(self) -> int:
        """The width and height of a token, in pixels."""
        return self.patch_size * self.merge

    @property
    def token_bytes(self) -> int:
        return CHANNELS * self.token_side**2

    @property
    def least_slice(self) -> int:
        """The fewest tokens that are worth a pass."""
        return math.ceil(_LEAST_SLICE_PATCHES / self.token_patches)

    @property
    def layer_parameters(self) -> int:
        return self.layers * self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)

    @property
    def parameters(self) -> int:
        """About how many the tower has, with its projector."""
        return self.layer_parameters + self.token_patches * self.hidden_size * self.output_size

    def working_bytes(self, element_bytes: int) -> int:
        """Returns the size of the largest crop's hidden states, and of two layers of its KV."""
        return self.most_tokens * self.token_patches * self.hidden_size * (4 + 4 * element_bytes)

    def products(self, tokens: int) -> int:
        """Returns about how many multiplications a crop of so many tokens takes."""
        patches = tokens * self.token_patches
        return patches * (self.layer_parameters + 2 * self.layers * self.hidden_size * patches)


def read_processor(config: ConfigFile) -> ConfigFile | None:
    """Returns the image processor's keys, from wherever `transformers` saved them, or None if there are none."""
    own, whole = (read_json_object(config.folder / name, optional=True) for name in PROCESSOR_FILES)
    if isinstance(nested := whole.get("image_processor"), dict):
        return replace(config, keys=nested, name=PROCESSOR_FILES[1])
    return replace(config, keys=own, name=PROCESSOR_FILES[0]) if own else None


def pixel_fields(processor: ConfigFile, resample: int) -> dict[str, Any]:
    """Reads how pixels are resampled and become numbers."""
    processor.only("do_resize", True)
    rescales, normalizes = (processor.get(key) is not False for key in ("do_rescale", "do_normalize"))
    return {
        "resample": processor.integer("resample", resample, least=0, most=_MOST_RESAMPLE),
        "rescale": processor.positive("rescale_factor", 1 / 255) if rescales else 1.0,
        "mean": _by_channel(processor, "image_mean") if normalizes else (0.0,) * CHANNELS,
        "std": _by_channel(processor, "image_std") if normalizes else (1.0,) * CHANNELS,
    }


def _by_channel(processor: ConfigFile, key: str) -> tuple[float, ...]:
    given = processor.get(key, 0.5)
    values = given if isinstance(given, list) else [given] * CHANNELS
    if len(values) != CHANNELS or not all(type(value) in (int, float) and math.isfinite(value) for value in values):
        raise processor.error(f"{key} must be {CHANNELS} numbers")
    return tuple(map(float, values))
