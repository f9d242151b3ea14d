"""Implements the part `sanitize`, which runs the small comparisons under compute-sanitizer.

Run as a module, this file is the program that is watched.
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
    "--launch-timeout=0",  # Importing torch can take longer than it would wait.
    "--report-api-errors=no",  # Torch provokes some as it probes the driver. `Launch` checks ours.
    "--print-limit=5",
    "--show-backtrace=device",
]
_CLEAN = re.compile(r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards")
_MAX_THREADS = 4
_MAX_OUTPUT = 20_000  # This many characters of a failed run's output are kept.


class _FencedKernels(Kernels):
    """Places each tensor in the emulator's memory, right before an inaccessible page."""

    def placed(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return tensor
        self.functions.emulator_allocate.restype = ctypes.c_void_p
        address = self.functions.emulator_allocate(ctypes.c_size_t(tensor.nbytes))
        memory = (ctypes.c_char * tensor.nbytes).from_address(address)
        finalizer = weakref.finalize(memory, self.functions.emulator_release, ctypes.c_void_p(address))
        finalizer.atexit = False
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def checks(run: Run) -> Checks:
    return {tool: partial(_watch, run, tool) for tool in _TOOLS}


def _watch(run: Run, tool: str) -> Outcome:
    command = [sys.executable, "-m", __name__, str(run.library), run.device, tool, str(run.seed)]
    if not run.emulated:
        sanitizer = str(find_cuda_tool("compute-sanitizer"))
        command = [sanitizer, "--tool", tool, *_TOOLS[tool], *_OPTIONS, *command]
    variables = {
        # Torch's allocator would hide an overrun inside one of its large blocks.
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "OMP_NUM_THREADS": str(min(_MAX_THREADS, os.cpu_count() or 1)),
    }
    ended = subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if ended.returncode == 0 and (run.emulated or _CLEAN.search(ended.stdout)):
        return Outcome()
    last_line = ended.stdout.strip().rpartition("\n")[2]
    return Outcome(f"exit status {ended.returncode}: {last_line}", {"output": ended.stdout[-_MAX_OUTPUT:]})


def _watched(library: str, device: str, tool: str, seed: str) -> None:
    """Runs the small cases, with the two types in turn.

    The references run on the CPU, so only our kernels are instrumented.
    """
    emulated = device == "cpu"
    kernels_type = _FencedKernels if emulated and tool == "memcheck" else Kernels
    kernels = kernels_type(Path(library), device)
    if emulated and tool == "racecheck":
        controls = (ctypes.c_int64 * 2).in_dll(kernels.functions, "emulator_controls")
        controls[1] = 1  # This field is `descending`, which runs the threads in reverse.
    for index, case in enumerate(cases.small()):
        dtype = torch.float16 if index % 2 else torch.bfloat16
        inputs = Inputs("cpu", dtype, int(seed) + index)
        fault = compare.check(kernels, case, inputs).fault
        if fault:
            sys.exit(f"{case.op}, {case.label}: {fault}")


if __name__ == "__main__":
    _watched(*sys.argv[1:])
