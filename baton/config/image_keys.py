"""The keys for images. Their names are vLLM's."""

import re
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from baton.config.sections import AS_LIST, Bytes, Count, Section
from baton.frontend.images.sources import DEFAULT_MAX_IMAGES, ImageSettings
from baton.models.config import ModelConfig
from baton.runner.settings import EngineSettings

MAX_IMAGES = 1024


def _domain(domain: str) -> str:
    if not re.fullmatch(r"(\*\.)?[a-z0-9._-]+|[0-9a-f]*:[0-9a-f:.]*:[0-9a-f.]*", domain := domain.strip("[] ").lower()):
        raise ValueError("should be a host's name or address, like images.example.com or *.example.com, with no port")
    return domain.removesuffix(".")


class MediaLimits(Section):
    no_effect = "video", "audio"  # none is taken

    image: Count = Field(default=DEFAULT_MAX_IMAGES, ge=0, le=MAX_IMAGES)


class ImageKeys(Section):
    limit_mm_per_prompt: MediaLimits = MediaLimits()
    allowed_media_domains: Annotated[list[Annotated[str, AfterValidator(_domain)]], AS_LIST] = []
    mm_processor_kwargs: dict[str, Any] = {}
    encoder_cache_size: Bytes = EngineSettings.encoder_cache_bytes

    def loaded_part(self, model: ModelConfig) -> ModelConfig:
        """Returns the model without its vision tower, if the workers are not to load that."""
        return model if self.limit_mm_per_prompt.image else replace(model, vision=None)

    def image_settings(self) -> ImageSettings:
        return ImageSettings(
            self.limit_mm_per_prompt.image, tuple(self.allowed_media_domains), self.mm_processor_kwargs
        )
