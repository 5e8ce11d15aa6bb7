"""Finds the cards that the Triton back end can use. Run as a program, it prints them for a launcher without torch."""

import importlib.util
import json
import re

import torch

from baton.errors import first_line

_OLDEST = (8, 0)  # bf16 tensor cores and asynchronous copies


def why_unfit(index: int) -> str | None:
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    if index >= (count := torch.cuda.device_count()):
        return f"only {count} GPU(s) are visible"
    if (capability := torch.cuda.get_device_capability(index)) < _OLDEST:
        return f"{torch.cuda.get_device_name(index)} is sm_{capability[0]}{capability[1]}, and the kernels need sm_80"
    if not has_code_for(capability, built := torch.cuda.get_arch_list()):
        card = f"{torch.cuda.get_device_name(index)} is sm_{capability[0]}{capability[1]}"
        return f"{card}, and torch {torch.__version__} was built for {', '.join(built)}; install another build"
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def has_code_for(capability: tuple[int, int], built: list[str]) -> bool:
    """Machine code also runs on later cards of its major version, and PTX (`compute_`) on all later ones."""
    codes = [(kind, divmod(int(number), 10)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built))]
    return not codes or any(own <= capability and (kind == "compute" or own[0] == capability[0]) for kind, own in codes)


def _describe(index: int) -> dict[str, object]:
    try:
        if problem := why_unfit(index):
            return {"problem": problem}
        return {"name": torch.cuda.get_device_name(index), "free_bytes": torch.cuda.mem_get_info(index)[0]}
    except RuntimeError as error:  # it is full, or belongs to another process
        return {"problem": first_line(error)}


if __name__ == "__main__":
    print(json.dumps([_describe(index) for index in range(max(1, torch.cuda.device_count()))]))
