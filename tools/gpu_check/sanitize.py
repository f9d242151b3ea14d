"""Runs the small comparisons under compute-sanitizer. Run as a module, it is the program that is watched.

The emulator has its own checks instead: inaccessible pages after every array, and threads in reverse.
"""

import ctypes
import os
import re
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import torch

from tools.gpu_check import cases, compare
from tools.gpu_check.build import ROOT, find_cuda_tool
from tools.gpu_check.inputs import Inputs
from tools.gpu_check.launch import Kernels
from tools.gpu_check.run import Checks, Outcome, Run

_TOOLS = {"memcheck": ["--padding=4096"], "racecheck": []}
_OPTIONS = [
    "--error-exitcode=1",
    "--launch-timeout=0",  # importing torch can take longer than it would wait
    "--report-api-errors=no",  # torch provokes some as it probes the driver; `Launch` checks ours
    "--print-limit=5",
    "--show-backtrace=device",
]
_CLEAN = re.compile(r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards")


class _FencedKernels(Kernels):
    def placed(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return tensor
        self.functions.emulator_allocate.restype = ctypes.c_void_p
        address = self.functions.emulator_allocate(ctypes.c_size_t(tensor.nbytes))
        memory = (ctypes.c_char * tensor.nbytes).from_address(address)
        weakref.finalize(memory, self.functions.emulator_release, ctypes.c_void_p(address)).atexit = False
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def checks(run: Run) -> Checks:
    return {tool: partial(_watch, run, tool) for tool in _TOOLS}


def _watch(run: Run, tool: str) -> Outcome:
    sanitizer = (
        []
        if run.emulated
        else [str(find_cuda_tool("compute-sanitizer")), "--tool", tool, *_TOOLS[tool], *_OPTIONS]
    )
    ended = subprocess.run(
        [*sanitizer, sys.executable, "-m", __name__, str(run.library), run.device, tool, str(run.seed)],
        cwd=ROOT,
        # Torch's allocator would hide an overrun inside one of its large blocks.
        env=os.environ
        | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": str(min(4, os.cpu_count() or 1))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if ended.returncode == 0 and (run.emulated or _CLEAN.search(ended.stdout)):
        return Outcome()
    last = ended.stdout.strip().rpartition("\n")[2]
    return Outcome(f"exit status {ended.returncode}: {last}", {"output": ended.stdout[-20_000:]})


def _watched(library: str, device: str, tool: str, seed: str) -> None:
    """With the references on the CPU, only our kernels are instrumented. The two types take turns."""
    kernels = (_FencedKernels if (device, tool) == ("cpu", "memcheck") else Kernels)(Path(library), device)
    if (device, tool) == ("cpu", "racecheck"):
        (ctypes.c_int64 * 2).in_dll(kernels.functions, "emulator_controls")[1] = 1  # descending
    for index, case in enumerate(cases.small()):
        inputs = Inputs("cpu", (torch.bfloat16, torch.float16)[index % 2], int(seed) + index)
        if fault := compare.check(kernels, case, inputs).fault:
            sys.exit(f"{case.op}, {case.label}: {fault}")


if __name__ == "__main__":
    _watched(*sys.argv[1:])
