"""Implements the part `compare`, which runs each kernel beside its float64 reference.

The kernel must then give the same bits in a second run, and from a CUDA graph.
"""

import math
from functools import partial
from itertools import product

import torch
from torch import Tensor

from tools.gpu_check import cases, references
from tools.gpu_check.cases import Case
from tools.gpu_check.inputs import Inputs
from tools.gpu_check.launch import Kernels, Launch
from tools.gpu_check.run import Checks, Outcome, Run

# As in fastdeploy_vl/ops/selfcheck.py, one step of the type is free, and the tolerance bounds the rest.
_STEPS = {torch.bfloat16: 2**-7, torch.float16: 2**-10}
_TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 2e-5, torch.int32: 1e-9}
_ROWS = 512  # This many are compared at a time, since a cache in float64 takes gigabytes.


def checks(run: Run) -> Checks:
    listed = cases.small() if run.emulated else cases.published()
    by_name: Checks = {}
    for index, (case, dtype) in enumerate(product(listed, _STEPS)):
        type_name = str(dtype).removeprefix("torch.")
        by_name[f"{case.op}, {case.label}, {type_name}"] = partial(_on_the_device, run, case, dtype, index)
    return by_name


def _on_the_device(run: Run, case: Case, dtype: torch.dtype, index: int) -> Outcome:
    return check(Kernels(run.library, run.device), case, Inputs(run.device, dtype, run.seed + index))


def deviation(result: Tensor, expected: Tensor) -> float:
    """Returns the largest difference relative to its row's largest value, or infinity if NaNs are misplaced.

    Rows are judged singly, since a long sequence's outputs are small beside a short one's, and since padding
    must be zero.
    """
    return max(map(_deviation, result.split(_ROWS), expected.split(_ROWS)))


def _deviation(result: Tensor, expected: Tensor) -> float:
    found = result.double().flatten(1)
    wanted = expected.double().flatten(1)
    if (found.isnan() != wanted.isnan()).any():
        return math.inf
    step = _STEPS.get(result.dtype, 0.0)
    excess = ((found - wanted).abs() - step * wanted.abs()).nan_to_num()
    largest = wanted.nan_to_num().abs().amax(1).clamp(min=1e-30)
    return float((excess.amax(1) / largest).max().clamp(min=0))


def check(kernels: Kernels, case: Case, inputs: Inputs) -> Outcome:
    """Checks one case. The reference runs where the inputs are.

    The outcome's `error` is the worst of the outputs', as a multiple of its tolerance.
    """
    fields = getattr(inputs, case.op)(*case.sizes)
    expected = references.BY_OP[case.op](fields)
    launch = Launch(kernels, case.op, fields)
    # A reference leaves out the blocks that only push a cache's offsets beyond 32 bits.
    outputs = {name: launch.tensors[name][-len(wanted) :] for name, wanted in expected.items()}
    initial = {name: output.clone() for name, output in outputs.items()}

    def take_results() -> dict[str, Tensor]:
        """Returns copies of the outputs, and resets them for the next run."""
        results = {name: output.to(expected[name].device, copy=True) for name, output in outputs.items()}
        for name, output in outputs.items():
            output.copy_(initial[name])
        return results

    launch()
    first = take_results()
    errors = [
        (deviation(result, expected[name]) / _TOLERANCES[result.dtype], name)
        for name, result in first.items()
    ]
    error, worst = max(errors)
    figures = {"error": error}
    if not error <= 1:  # NaN fails too.
        return Outcome(f"`{worst}` is off by {error:.3g} times the tolerance", figures)

    repeats = {"a second run": launch.__call__, "a graph's replay": launch.as_a_graph}
    for what, repeat in repeats.items():
        repeat()
        for name, result in take_results().items():
            if not torch.equal(result.view(torch.uint8), first[name].view(torch.uint8)):
                return Outcome(f"{what} gave other bits in `{name}`", figures)
    return Outcome("", figures)
