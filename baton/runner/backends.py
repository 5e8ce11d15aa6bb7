"""Opens the kernels that an engine's settings ask for. Only that back end's compiler is imported."""

from baton.kernels.interface import Kernels
from baton.kernels.reference.backend import ReferenceKernels
from baton.runner.settings import EngineSettings


def open_kernels(settings: EngineSettings, threads: int, rank: int = 0) -> Kernels:
    device = settings.device
    if device.gpu is None:
        if device.uses_reference:
            return ReferenceKernels()
        from baton.kernels.cpu.backend import CpuKernels

        return CpuKernels(threads)

    from baton.kernels.gpu.backend import TritonKernels, open_device

    card = open_device((device.gpu, *device.other_gpus)[rank])
    if device.uses_reference:
        return ReferenceKernels(card.place)
    return TritonKernels(card, settings.dtype, device.graph_sizes, device.pads_graphs)
