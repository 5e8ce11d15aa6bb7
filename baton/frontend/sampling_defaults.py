"""The sampling parameters that a checkpoint's makers chose, for requests that do not set their own."""

from pathlib import Path
from typing import Any

from baton.errors import RequestError, SetupError
from baton.files import read_json_object
from baton.frontend.parameters import Parameters

_CUTS = ("top_p", "top_k", "min_p")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
DEFAULTED_KEYS = ("temperature", *_CUTS, *_PENALTIES)


def wants_draw(given: Parameters) -> bool:
    return given.top_p < 1 or given.top_k > 0 or given.min_p > 0


class SamplingDefaults:
    def __init__(self, folder: Path | None) -> None:
        """Reads the defaults in a model's folder. With no folder, every default is OpenAI's."""
        path = folder and folder / "generation_config.json"
        given = read_json_object(path, optional=True) if path else {}
        try:
            checked = Parameters.checked({key: given.get(key) for key in DEFAULTED_KEYS}, strict=False)
        except RequestError as error:
            raise SetupError(f"{path}: {error}; `generation_config: trtllm` ignores it") from None
        self._values: dict[str, Any] = checked.model_dump(include=checked.model_fields_set)
        self._do_sample = given.get("do_sample")

    @property
    def given(self) -> dict[str, Any]:
        return dict(sorted(self._values.items()), do_sample=self._do_sample)

    @property
    def says_how_to_draw(self) -> bool:
        return self._do_sample is not None or not self._values.keys().isdisjoint(["temperature", *_CUTS])

    def prefer_greedy(self) -> None:
        """Makes greedy decoding the default, unless the checkpoint says how to draw."""
        if not self.says_how_to_draw:
            self._do_sample = False

    def applied_to(self, given: Parameters) -> dict[str, Any]:
        """Returns the values that replace the request's. A beam search draws nothing, so it takes only penalties."""
        defaults = dict(self._values)
        if self._do_sample is False and not wants_draw(given):
            defaults["temperature"] = 0.0
        taken = set(_PENALTIES if given.use_beam_search else DEFAULTED_KEYS) - given.model_fields_set
        values = {key: value for key, value in defaults.items() if key in taken}
        return {**values, "top_k": max(values.get("top_k", given.top_k), 0)}
