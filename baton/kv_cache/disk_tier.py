"""The store of the disk tier: a copy of the folder's index in memory, which a thread keeps up to date."""

import contextlib
import queue
import sqlite3
import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from baton.kv_cache.block_files import fault_of
from baton.kv_cache.disk_folder import Changes, DiskFolder
from baton.kv_cache.store import Names, Place, Store
from baton.protocol.request import DISK

_POLL_SECONDS = 0.5  # for what other workers have saved or evicted
_START_SECONDS = 20.0  # that a worker waits for the index. After that it serves, and the tier joins in when it can
_SQLITE_KINDS = {sqlite3.SQLITE_FULL: "full", sqlite3.SQLITE_READONLY: "denied", sqlite3.SQLITE_CANTOPEN: "denied"}
_SQLITE_KINDS |= {sqlite3.SQLITE_BUSY: "timeout", sqlite3.SQLITE_CORRUPT: "index", sqlite3.SQLITE_NOTADB: "index"}
_SQLITE_KINDS |= dict.fromkeys([sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT], "index")  # as from a damaged schema

_Then = Callable[[Any, str | None], None]  # gets an operation's result, and what went wrong


class DiskStore(Store):
    def __init__(self, folder: DiskFolder, call_soon: Callable[..., None]) -> None:
        """`call_soon` hands a call to the engine's loop, which must not be running yet."""
        super().__init__(DISK, folder.capacity, folder.charged_bytes)
        self._folder, self._call_soon = folder, call_soon
        self._operations: queue.Queue[tuple[Callable[[], Any], _Then] | None] = queue.Queue()
        self._is_failing = False
        has_listed = threading.Event()
        threading.Thread(target=self._run, args=[has_listed], name="tier-index", daemon=True).start()
        has_listed.wait(_START_SECONDS)
        self.identity = folder.identity and f"{folder.identity}-{folder.layout_id.hex()}"

    def place_of(self, name: bytes) -> Place:
        return self._folder.path_of(name)

    def claim(self, names: Names, then: Callable[[dict[bytes, Place]], None]) -> None:
        self._operations.put((partial(self._folder.claim, names), lambda drafts, _: then(drafts or {})))

    def commit(self, places: dict[bytes, Place], written: Names, then: Callable[[], None]) -> None:
        self._operations.put((partial(self._folder.commit, places, written), lambda *_: then()))

    def touch(self, names: Names, then: Callable[[], None]) -> None:
        self._operations.put((partial(self._folder.touch, names), lambda *_: then()))

    def drop(self, names: Collection[bytes]) -> None:
        self._apply(Changes(dict.fromkeys(names), is_listing=False))
        self._operations.put((partial(self._folder.drop, names), lambda *_: None))

    def clear(self, then: Callable[[str | None], None]) -> None:
        self._apply(Changes({}, is_listing=True))
        self._operations.put((self._folder.clear, lambda _, problem: then(problem)))

    def close(self) -> None:
        self._operations.put(None)

    def _apply(self, changes: Changes) -> None:
        gone = dict.fromkeys(self.held.keys() - changes.names.keys()) if changes.is_listing else {}
        for name, is_routing_key in (gone | changes.names).items():
            self._note(name, is_routing_key)

    def _run(self, has_listed: threading.Event) -> None:
        self._follow(has_listed.set)
        while True:
            try:
                operation = self._operations.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                self._follow()
                continue
            if operation is None:
                self._folder.close()
                return
            result = self._attempt(operation[0])
            self._follow(partial(self._call_soon, operation[1], *result))

    def _follow(self, then: Callable[[], None] = lambda: None) -> None:
        """Passes on the folder's changes. An index that is new to this worker may have lost files, so it tidies."""
        known = self._folder.identity
        changes, problem = self._attempt(self._folder.changes, is_counted=not self._is_failing)
        self._is_failing = problem is not None
        if changes and any(changes):
            self._call_soon(self._apply, changes)
        then()
        if known != self._folder.identity:
            self._attempt(self._folder.tidy)

    def _attempt(self, work: Callable[[], Any], is_counted: bool = True) -> tuple[Any, str | None]:
        """Returns the work's result, and the last thing that went wrong in it."""
        result, faults = None, []
        try:
            result = work()
        except OSError as error:
            self._folder.faults.append(error)
        except (sqlite3.Error, AttributeError, TypeError, ValueError) as error:  # a damaged row may hold anything
            kind = _SQLITE_KINDS.get(getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF, "io")
            faults.append((kind, f"{self._folder.index}: {error}"))
            if kind == "index":
                with contextlib.suppress(OSError):
                    self._folder.index.unlink()
        while self._folder.faults:
            faults.append(fault_of(self._folder.faults.pop()).args)
        for fault in faults if is_counted else ():
            self._call_soon(self.faults.add, *fault)
        return result, faults[-1][1] if faults else None
