"""The weights and adapters of a model in this process. It is to its engine what a router is to a worker."""

import os
import threading
from functools import partial

from baton.errors import RequestError, SetupError
from baton.files import absolute_if_local
from baton.frontend.input_processor import InputSettings
from baton.models.config import ModelConfig
from baton.models.locate import locate_model
from baton.models.lora_file import LoraFile, check_adapter_name
from baton.models.weights.files import files_stamp
from baton.offline.engine_thread import EngineThread
from baton.offline.named_tensors import NamedTensors, Overlay
from baton.runner.settings import EngineSettings


class LocalWeights:
    """Any thread may call its methods."""

    def __init__(self, driver: EngineThread, files: InputSettings, model: ModelConfig, engine: EngineSettings) -> None:
        self.adapters: dict[str, LoraFile] = {}
        self._driver, self._files, self._model, self._lora = driver, files, model, engine.lora
        self._base = files.folder, files_stamp(files.folder)
        self._overlay: Overlay | None = None
        self._swapping = threading.Lock()
        for name, source in files.lora_modules.items():
            try:
                self.load_adapter(name, source)
            except SetupError as error:
                raise SetupError(f"lora_modules: {name}: {error}") from None

    def load_adapter(self, name: str, source: str) -> None:
        if not self._lora:
            raise SetupError("this model takes no LoRA adapters; open it with enable_lora=True")
        check_adapter_name(name, (self._files.name,))
        file = LoraFile(source, self._model)
        file.check_fits(self._driver.executor.runner.adaptable, self._lora.max_rank)
        self.adapters[name] = file

    def adapter_named(self, name: str | None) -> LoraFile | None:
        if name is None:
            return None
        if not (file := self.adapters.get(name)):
            known = ", ".join(self.adapters) or "none"
            raise RequestError(f"no LoRA adapter is named {name!r}; loaded: {known}", "lora", 404, "model_not_found")
        return file

    def update(self, weights: "str | os.PathLike[str] | NamedTensors", aborts: bool) -> str:
        with self._swapping:
            if isinstance(weights, str | os.PathLike):
                fingerprint = self._driver.swap(source := absolute_if_local(os.fspath(weights)), aborts, lambda _: None)
                folder, overlay = locate_model(source, with_tokenizer=False), None
                self._base = folder, files_stamp(folder)
            else:
                overlay = Overlay(weights, *self._base, self._overlay)
                try:
                    check = partial(overlay.check_all_read, model=self._model)
                    fingerprint = self._driver.swap(str(overlay.folder), aborts, check)
                except BaseException:
                    overlay.close()
                    raise
            self.close()
            self._overlay = overlay
            return fingerprint

    def close(self) -> None:
        if self._overlay:
            self._overlay.close()
