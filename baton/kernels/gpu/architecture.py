"""What a card's architecture allows a kernel, from the table of compute capabilities in CUDA's programming guide."""

from typing import NamedTuple

import torch

from baton.kernels.gpu.device import Device

_PROCESSORS_WITHOUT_A_CARD = 2  # few, so that a small product gives each program several tiles


class Architecture(NamedTuple):
    shared_bytes: int  # the most that one program may have
    has_tma: bool = False
    mma: str = "mma.sync"  # the tensor-core instructions that Triton uses for a tile of 64 lines or more

    @property
    def has_async_mma(self) -> bool:
        """Whether tensor cores read shared memory while a program goes on, so that a pipeline needs one more buffer."""
        return self.mma != "mma.sync"


_LEAST = Architecture(99 << 10)
_ARCHITECTURES = {
    **dict.fromkeys(["sm_80", "sm_87"], Architecture(163 << 10)),
    **dict.fromkeys(["sm_86", "sm_89"], _LEAST),
    "sm_90": Architecture(227 << 10, True, "wgmma"),
    **dict.fromkeys(["sm_100", "sm_103", "sm_110"], Architecture(227 << 10, True, "tcgen05.mma")),
    **dict.fromkeys(["sm_120", "sm_121"], Architecture(99 << 10, True)),
}


def architecture_of(device: Device) -> Architecture:
    """A card that is not listed, and the interpreter, get what every supported card has."""
    return _ARCHITECTURES.get(device.architecture, _LEAST)


def multiprocessors(device: Device) -> int:
    if device.place.type != "cuda":
        return _PROCESSORS_WITHOUT_A_CARD
    return int(torch.cuda.get_device_properties(device.place).multi_processor_count)
