"""The emulator notices the faults that it is there for."""

import pytest

from fastdeploy_vl.core.dtypes import BFLOAT16
from fastdeploy_vl.ops.selfcheck import SelfCheck

NORM = "add_norm", "norm", "norm.cu"
FLASH = "varlen_attention", "varlen_attention", "flash.cuh"
GEMM = "quantized_linear", "linear", "grouped_gemm.cuh"
WRONG = "a wrong result"
BEFORE_VALUES = "wait_for_copies<0>();\n    sync_block();\n    if"
MUTANTS = {
    "dropped barrier": (*NORM, "  sync_block();", "", WRONG),
    "dropped barrier in a pipeline": (*FLASH, BEFORE_VALUES, "wait_for_copies<0>(); if", WRONG),
    "dropped wait": (*FLASH, BEFORE_VALUES, "sync_block(); if", WRONG),
    "barrier for one lane": (*NORM, "  sync_block();", "if (lane_index() == 0) sync_block();", "diverged"),
    "barrier for one warp": (
        *NORM,
        "  sync_block();",
        "if (warp_index() == 0) sync_block();",
        "same barrier",
    ),
    "wrong index": (*NORM, "args.weight + column + i", "args.weight + column", WRONG),
    "unwritten shared memory": (*NORM, "scratch[warp_index()] =", "scratch[warp_index() / 2] =", WRONG),
    "read past the end": (*NORM, "args.weight + column + i", "args.weight + column + i + 4", "out of bounds"),
    "write before the start": (*NORM, "(args.out) + row", "(args.out) - 8 + row", "guard zone"),
    "past shared memory": (*NORM, "scratch + kWarps", "scratch + kWarps + 1", "out of bounds"),
    "misaligned read": (*NORM, "args.weight + column + i", "args.weight + 1", "misaligned"),
    "sums written over live stages": (*GEMM, "sync_block();  // every copy", "//", WRONG),
}


def outcome(op):
    check = SelfCheck(dtype=BFLOAT16)
    try:
        return "right" if getattr(check, op)() <= check.tolerance else WRONG
    except OSError as error:
        return str(error)


@pytest.mark.parametrize(("op", "kernel", "file", "old", "new", "symptom"), MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_fails(gpu, tmp_path, op, kernel, file, old, new, symptom):
    with gpu.mutated(kernel, file, old, new, tmp_path):
        outcomes = [outcome(op) for gpu.controls.descending in (False, True)]
    assert any(symptom in found for found in outcomes), outcomes
    assert outcome(op) == "right"
