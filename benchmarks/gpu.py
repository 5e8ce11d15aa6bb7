"""`baton check-gpu`, from a checkout on a machine that has only torch, Triton and NumPy: `python -m benchmarks.gpu`."""

import argparse
import os
import sys
from pathlib import Path

from baton.errors import SetupError
from baton.gpu_check.parts import DTYPES, HELP, SHAPES, Options
from baton.gpu_check.run import check_gpu

_FLAGS = {
    **{name: {"type": int} for name in ("gpu", "layers", "budget", "jobs")},
    "dtype": {"choices": DTYPES},
    "shape": {"choices": SHAPES},
    "checks_only": {"action": "store_true"},
    "only": {"action": "append"},
    "report": {},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for name, keys in _FLAGS.items():
        parser.add_argument(*sorted({f"--{name}", f"--{name.replace('_', '-')}"}), help=HELP[name], **keys)
    paths = str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")  # for the child processes
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    try:
        return check_gpu(Options(**vars(parser.parse_args())))
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
