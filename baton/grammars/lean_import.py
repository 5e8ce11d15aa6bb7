"""Imports xgrammar without the libraries that only its conveniences use."""

import importlib
import sys
from unittest import mock


def import_xgrammar_alone() -> None:
    """Imports xgrammar with stand-ins for `transformers` and torch, unless they are loaded already.

    That saves seconds and hundreds of megabytes. xgrammar's helpers for those libraries then do not work, so this is
    for Baton's own processes, never for a user's.
    """
    unloaded = [name for name in ("torch", "transformers") if name not in sys.modules]
    try:
        sys.modules.update(dict.fromkeys(unloaded))  # type: ignore[arg-type]
        importlib.import_module("tvm_ffi")  # xgrammar's binding does without torch, but would not take a stand-in
        sys.modules.update({name: mock.Mock(LogitsProcessor=object) for name in unloaded})
        importlib.import_module("xgrammar")
    finally:
        for name in unloaded:
            del sys.modules[name]
