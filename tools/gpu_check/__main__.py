"""Builds the CUDA kernels, compares them with float64, runs compute-sanitizer and times them.

The exit status is 1 for a wrong result, a sanitizer's finding or a part that could not run.
"""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from tools.gpu_check import build, cases
from tools.gpu_check.benchmark import benchmark
from tools.gpu_check.compare import compare
from tools.gpu_check.launch import Kernels
from tools.gpu_check.sanitize import sanitize

_PARTS = ("compare", "sanitize", "time")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", choices=_PARTS, action="append", help="run this part; may be repeated")
    choice.add_argument("--emulate", action="store_true", help="without a GPU: compare at small sizes")
    choice.add_argument("--sanitized", action="store_true", help=argparse.SUPPRESS)  # the sanitizer's child
    parser.add_argument("--library", type=Path, help="kernels that are already built")
    parser.add_argument("--seed", type=int, default=0, help="of the random inputs")
    options = parser.parse_args()
    if not options.emulate and not (torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8):
        parser.error("torch sees no GPU of sm_80 or newer; --emulate needs none")
    return options


def _check_gpu(options: argparse.Namespace, folder: Path) -> bool:
    start = time.monotonic()
    major, minor = torch.cuda.get_device_capability()
    print(f"{torch.cuda.get_device_name()} (sm_{major}{minor}), torch {torch.__version__}", flush=True)
    library = (options.library or build.for_gpu(10 * major + minor, folder)).resolve()
    kernels = Kernels(library, "cuda")
    parts = {
        "compare": lambda: compare(kernels, cases.published(), "cuda", options.seed),
        "sanitize": lambda: sanitize(library, options.seed),
        "time": lambda: benchmark(kernels, options.seed),
    }
    passed = {}
    for part in options.only or _PARTS:
        print(f"\n== {part}, from {time.monotonic() - start:.0f} s", flush=True)
        try:
            passed[part] = parts[part]()
        except (RuntimeError, OSError):  # the sanitizer has its own process, and can say where a fault lies
            traceback.print_exc()
            passed[part] = False
    verdicts = ", ".join(f"{part} {'ok' if ok else 'FAILED'}" for part, ok in passed.items())
    print(f"\n{verdicts}; {time.monotonic() - start:.0f} s in all")
    return all(passed.values())


def main() -> bool:
    options = _parse()
    if options.sanitized:  # with the references on the CPU, only our kernels are instrumented
        return compare(Kernels(options.library, "cuda"), cases.small(), "cpu", options.seed)
    with tempfile.TemporaryDirectory() as folder:
        if not options.emulate:
            return _check_gpu(options, Path(folder))
        library = options.library or build.for_emulator(Path(folder))
        return compare(Kernels(library, "cpu"), cases.small(), "cpu", options.seed)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
