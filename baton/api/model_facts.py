"""What a model's card tells a batch job: all that its answers depend on, and how many requests keep it busy."""

import hashlib
from typing import Any

from msgspec import Struct

from baton.frontend.input_processor import InputProcessor


class ModelFacts(Struct):
    """A card has these under `baton` while its model is ready."""

    product: str
    has_chat_template: bool
    takes_images: bool
    has_sampling_defaults: bool
    fingerprints: dict[str, str]  # by the name of a part, for people to read
    system_fingerprint: str = ""
    batch_slots: int = 0  # of all its workers
    max_seq_len: int = 0


def lasting_facts(input_processor: InputProcessor) -> ModelFacts:
    """Returns the facts that do not change while a router runs."""
    settings, tokenizer, defaults = (
        input_processor.settings,
        input_processor.tokenizer,
        input_processor.sampling_defaults,
    )
    parts: dict[str, Any] = {
        "tokenizer": (tokenizer.identity, sorted(tokenizer.stop_tokens)),
        "chat template": [template.source for template in input_processor.templates.values()],
        "sampling defaults": defaults.given,
        "parsers": (settings.tool_parser, settings.reasoning_parser),
        "guided decoding keys": (settings.grammar_backend, settings.is_lenient),
        "image keys": settings.images.processor_keys,
    }
    fingerprints = {name: hashlib.sha256(ascii(part).encode()).hexdigest()[:16] for name, part in parts.items()}
    traits = "default" in input_processor.templates, bool(input_processor.images), defaults.says_how_to_draw
    return ModelFacts(input_processor.model.product, *traits, fingerprints)
