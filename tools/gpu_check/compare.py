"""Runs each kernel beside its float64 reference, again for identical bits, and from a CUDA graph."""

import math
from collections.abc import Callable, Iterable
from itertools import product

import torch
from torch import Tensor

from tools.gpu_check import references
from tools.gpu_check.cases import Case
from tools.gpu_check.header import ARGUMENTS
from tools.gpu_check.inputs import Inputs
from tools.gpu_check.launch import Kernels, Launch, LaunchError
from tools.gpu_check.timer import capture

# Those of fastdeploy_vl/ops/selfcheck.py: one step of the type is free, and then this much may remain.
_STEPS = {torch.bfloat16: 2**-7, torch.float16: 2**-10}
_TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 2e-5, torch.int32: 1e-9}
_ROWS = 512  # at a time, since a cache in float64 takes gigabytes


def compare(kernels: Kernels, cases: Iterable[Case], home: str, seed: int) -> bool:
    """Inputs and references are computed on `home`; graphs are tried if that is the GPU."""
    errors: dict[str, list[float]] = {op: [] for op in ARGUMENTS}
    for index, (case, dtype) in enumerate(product(cases, _STEPS)):
        name = f"{case.op} ({case.label}; {dtype})"
        try:
            error, fault = _check(kernels, case, Inputs(home, dtype, seed + index), graphed=home == "cuda")
        except (LaunchError, torch.OutOfMemoryError) as failure:
            error, fault = math.inf, str(failure)
        except RuntimeError as failure:  # a fault on the device spoils all that would follow
            raise RuntimeError(f"stopped at {name}") from failure
        errors[case.op].append(error)
        if error > 1:
            print(f"WRONG {name}: {fault}", flush=True)
    print(f"{'op':<18}{'cases':>6}{'wrong':>6}  worst error / tolerance")
    for op, found in errors.items():
        wrong = sum(error > 1 for error in found)
        print(f"{op:<18}{len(found):>6}{wrong:>6}  {max(found, default=math.nan):.2f}", flush=True)
    return all(found and max(found) <= 1 for found in errors.values())


def deviation(result: Tensor, expected: Tensor) -> float:
    """The largest difference relative to its row's largest value; infinite if NaN differ in place.

    By rows, since a long sequence's outputs are small beside a short one's, and padding must be zero.
    """
    return max(map(_deviation, result.split(_ROWS), expected.split(_ROWS)))


def _deviation(result: Tensor, expected: Tensor) -> float:
    found, wanted = result.double().flatten(1), expected.double().flatten(1)
    if (found.isnan() != wanted.isnan()).any():
        return math.inf
    excess = ((found - wanted).abs() - _STEPS.get(result.dtype, 0.0) * wanted.abs()).nan_to_num()
    largest = wanted.nan_to_num().abs().amax(1).clamp(min=1e-30)
    return float((excess.amax(1) / largest).max().clamp(min=0))


def _check(kernels: Kernels, case: Case, inputs: Inputs, *, graphed: bool) -> tuple[float, str]:
    """The worst error as a multiple of its tolerance, and what it is in words."""
    fields = getattr(inputs, case.op)(*case.sizes)
    expected = references.BY_OP[case.op](fields)
    launch = Launch(kernels, case.op, fields)
    # A reference leaves out the blocks that only push a cache's offsets beyond 32 bits.
    outputs = {name: launch.tensors[name][-len(wanted) :] for name, wanted in expected.items()}
    initial = {name: output.clone() for name, output in outputs.items()}

    def take_results() -> dict[str, Tensor]:
        results = {name: output.to(expected[name].device, copy=True) for name, output in outputs.items()}
        for name, output in outputs.items():
            output.copy_(initial[name])
        return results

    launch()
    first = take_results()
    error, worst = max((deviation(first[n], expected[n]) / _TOLERANCES[first[n].dtype], n) for n in first)
    if error <= 1:
        repeats: dict[str, Callable[[], None]] = {"a second run": launch}
        if graphed:
            repeats["a graph's replay"] = capture(launch).replay
        for what, run in repeats.items():
            run()
            for name, result in take_results().items():
                if not torch.equal(result.view(torch.uint8), first[name].view(torch.uint8)):
                    return math.inf, f"{what} gave other bits in `{name}`"
    return error, f"`{worst}` is off by {error:.3g} times the tolerance"
