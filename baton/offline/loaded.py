"""What `LLM` and `Encoder` share: a model that is held until it is closed or dropped."""

import os
import warnings
import weakref
from typing import Any, ClassVar, Self

from baton.errors import RequestError
from baton.offline.local_model import LocalModel


class Loaded:
    _is_encoder: ClassVar[bool] = False

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._name = "Encoder" if self._is_encoder else "LLM"
        local = LocalModel(os.fspath(model), _paths_as_text(settings), self._name, self._is_encoder)
        self._model: LocalModel | None = local
        self._close_driver = weakref.finalize(self, local.driver.unload)
        for note in local.notes:
            warnings.warn(note.removeprefix("warning: "), stacklevel=2)

    def close(self) -> None:
        """Ends what is still running with an error, and frees the model."""
        self._close_driver()
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _opened(self) -> LocalModel:
        if self._model is None:
            raise RequestError(f"this {self._name} is closed", status=503)
        return self._model


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _paths_as_text(inner) for key, inner in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
