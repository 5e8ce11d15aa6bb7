"""Keeps the fastest tile of each product on disk, so that only a first start times them."""

import contextlib
import functools
import json
import logging
from pathlib import Path
from typing import Any

import torch

from baton.files import write_atomically
from baton.kernels.gpu.disk_cache import gpu_cache_folder, taking_turns
from baton.kernels.gpu.program import Program
from baton.protocol.identity import short_hash

_log = logging.getLogger(__name__)
VERSION = 1


@functools.cache
def _source_digest() -> str:
    return short_hash(*(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


class TileStore:
    """A file has one product's tiles by class of rows. Each is the `repr` of a tile that has passed this start's check.

    So no file can change a bit of any answer.
    """

    def __init__(self) -> None:
        self._known: dict[str, dict[str, str]] = {}  # by file name. The disk may take no files

    def tune(self, program: Program) -> None:
        """Fills `program.tiles.chosen` from disk, and times the products that are not there."""
        device, tiles, products = program.device, program.tiles, program.products
        usable = {repr(tile): tile for tile in tiles.of_products(program.dtype)}
        setting = device.name, device.family, torch.__version__, _source_digest(), program.dtype, sorted(usable)
        for number, (matrix, activation, most_rows) in enumerate(products, 1):
            name = short_hash(*setting, product := (matrix.kind, activation), matrix.whole_outputs, most_rows)
            path = gpu_cache_folder() / "tiles" / f"{name}.json"
            with contextlib.ExitStack() as stack:
                if not (found := self._known.get(name) or _read(path, usable)):
                    # One at a time, whatever its product: workers that share a card would spoil each other's times.
                    stack.enter_context(taking_turns("timing tiles", device.name))
                    found = _read(path, usable)
                if not found:
                    _log.info("timing the tiles of product %d of %d, %d by %d", number, len(products), *matrix.shape)
                    tiles.tune(device, matrix, program.dtype, activation, most_rows)
                    own = {str(key[2]): repr(tile) for key, tile in tiles.chosen.items() if key[:2] == product}
                    found = {rows: tile for rows, tile in own.items() if tile in usable}
                    _write(path, found)
            self._known[name] = found
            tiles.chosen.update({(*product, int(rows)): usable[tile] for rows, tile in found.items()})


def _read(path: Path, usable: dict[str, Any]) -> dict[str, str]:
    """Returns nothing for a file that is missing, damaged or of another version."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match json.loads(path.read_bytes()):
            case {"version": version, "tiles": dict(found)} if version == VERSION:
                if all(rows.isdecimal() and str(tile) in usable for rows, tile in found.items()):
                    return found
    return {}


def _write(path: Path, found: dict[str, str]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"version": VERSION, "tiles": found}).encode())
    except OSError as error:
        _log.warning("cannot keep tile choices in %s (%s); set BATON_CACHE_DIR", path.parent, error.strerror)
