"""Prepares bodies that are large or have images in child processes, where they stall no stream and can be abandoned.

The router and its own children exchange pickles over their pipes. Nothing that a client sent is ever unpickled.
"""

import asyncio
import copyreg
import io
import pickle
from typing import Any

from baton.api.preparation import Preparation, Result
from baton.cluster.helper import HelperProcess, TooCostly
from baton.cluster.tasks import run_together
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor
from baton.host import this_host
from baton.lifeline import Lifeline
from baton.text.tokenizer import Tokenizer

MAX_CPU_SECONDS = 300.0
_FEWEST_CHILDREN = 2  # so that one slow body holds up no other
_MOST_CHILDREN, _CORES_PER_CHILD = 16, 4


class LargeBodyHelpers:
    def __init__(self, input_processor: InputProcessor) -> None:
        self._tokenizer = input_processor.tokenizer
        setup = {"settings": pickle.dumps((input_processor.settings, input_processor.model))}
        name = "the reader of large bodies"
        children = min(max(_FEWEST_CHILDREN, this_host().cores // _CORES_PER_CHILD), _MOST_CHILDREN)
        self._helpers = [HelperProcess(name, __name__, setup, MAX_CPU_SECONDS) for _ in range(children)]
        # The last used goes first, since it has a conversation's earlier turns and images cached.
        self._idle = asyncio.LifoQueue[HelperProcess]()
        for helper in self._helpers:
            self._idle.put_nowait(helper)

    async def run(self) -> None:
        await run_together(*(helper.run(on_demand=True) for helper in self._helpers))

    async def prepare(self, preparation: Preparation[Result], raw: bytes) -> Result:
        helper = await self._idle.get()
        try:
            answer = await helper.ask(preparation=pickle.dumps(preparation), raw=raw)
        except TooCostly as error:
            raise RequestError(f"the body cannot be read: it {error}", status=413) from None
        finally:
            self._idle.put_nowait(helper)
        result = await asyncio.to_thread(_Unpickler(answer["result"], self._tokenizer).load)
        if isinstance(result, RequestError):
            raise result
        return result


def _own_tokenizer() -> Any:
    """Stands for the tokenizer in a pickle, since each process has its own."""


class _YieldingReader(io.BytesIO):
    def read(self, size: int | None = -1) -> bytes:
        """Reads through Python code, so that the GIL can pass to the event loop between a pickle's frames."""
        return super().read(size)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tokenizer: Tokenizer) -> None:
        super().__init__(_YieldingReader(data))
        self._tokenizer = tokenizer

    def find_class(self, module: str, name: str) -> Any:
        return (lambda: self._tokenizer) if name == _own_tokenizer.__name__ else super().find_class(module, name)


def _serve() -> None:
    launcher = Lifeline()
    input_processor = InputProcessor(*pickle.loads(launcher.receive()["settings"]))
    copyreg.pickle(Tokenizer, lambda _: (_own_tokenizer, ()))
    launcher.send()
    while True:
        launcher.send(result=_pickled_result(input_processor, **launcher.receive()))


def _pickled_result(input_processor: InputProcessor, preparation: bytes, raw: bytes) -> bytes:
    try:
        return pickle.dumps(pickle.loads(preparation)(input_processor, raw))
    except RequestError as error:
        return pickle.dumps(error)


if __name__ == "__main__":
    _serve()
