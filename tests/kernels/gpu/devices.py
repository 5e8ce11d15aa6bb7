"""An interpreter that refuses any access outside the tensors of a launch, which a card might let pass unseen."""

import threading
import weakref
from functools import partial
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels.gpu.backend import TritonKernels, open_device
from baton.kernels.gpu.interpreter import Interpreter


class BoundedInterpreter(Interpreter):
    """An interpreter whose new memory is NaN or a wild index, so that a read of what was never written shows too."""

    def __init__(self):
        super().__init__()
        self._patching = threading.Lock()
        self.by_address = []  # tensors that a kernel is told of inside another
        self.placed = weakref.WeakValueDictionary()  # likewise, an adapter's

    def empty(self, *shape, dtype=torch.float32):
        tensor = super().empty(*shape, dtype=dtype)
        if tensor.numel() < 2**28:
            tensor.fill_(torch.nan if dtype.is_floating_point else min(2**30, torch.iinfo(dtype).max))
        return tensor

    def _interpret(self, kernel, grid, args):
        # A descriptor's loads and stores reach the two methods below, masked by the shape that it claims.
        given = [arg.base if isinstance(arg, TensorDescriptor) else arg for arg in args]
        extents = [
            _extent(arg) for arg in (*given, *self.by_address, *self.placed.values()) if isinstance(arg, torch.Tensor)
        ]
        builder = interpreter.interpreter_builder
        load, store = (
            partial(type(builder).create_masked_load, builder),
            partial(type(builder).create_masked_store, builder),
        )

        def check(pointers, mask):
            addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
            if addresses.size:
                low, high = addresses.min(), addresses.max()
                assert any(start <= low and high < end for start, end in extents), f"{kernel.__name__} is out of bounds"

        with (
            self._patching,
            mock.patch.object(builder, "create_masked_load", lambda *a, **k: (check(a[0], a[1]), load(*a, **k))[1]),
            mock.patch.object(builder, "create_masked_store", lambda *a, **k: (check(a[0], a[2]), store(*a, **k))[1]),
        ):
            super()._interpret(kernel, grid, args)


def _extent(tensor):
    """Returns the addresses from a tensor's first element to just past its last. A layer of the cache has gaps."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize if tensor.numel() else 0


class CheckedKernels(TritonKernels):
    def place(self, tensor):
        placed = super().place(tensor)
        if isinstance(self.device, BoundedInterpreter):
            self.device.placed[id(placed)] = placed
        return placed

    def sample(self, logits, draws, num_tokens):
        self.device.by_address = [logits, *(draw.processed for draw in draws)]
        return super().sample(logits, draws, num_tokens)


def checked_device():
    device = open_device(0)
    return BoundedInterpreter() if isinstance(device, Interpreter) else device
