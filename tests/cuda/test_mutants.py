"""The emulator notices the faults that it is there for."""

import pytest

from fastdeploy_vl.core.dtypes import BFLOAT16
from fastdeploy_vl.ops.matrix import MatrixLayout
from fastdeploy_vl.ops.selfcheck import SelfCheck

NORM = "add_norm", "norm", "norm.cu"
FLASH = "varlen_attention", "varlen_attention", "flash.cuh"
PREFIX = "prefix_attention", "varlen_attention", "varlen_attention.cu"
GEMM = "quantized_linear", "linear", "grouped_gemm.cuh"
PLAIN = "plain_linear", "linear", "gemm_weights.cuh"
GROUPS = "plain_linear", "linear", "grouped_gemm.cuh"
EMBED = "embed", "embed", "embed.cu"
SAMPLE = "sample", "sample", "sample.cu"
SHARED = "shared_key_attention", "shared_key_attention", "shared_key_attention.cu"
MERGE = "mla_attention", "mla_attention", "paged.cuh"
SHRINK = "adapted_linear", "linear", "low_rank.cuh"
ARGUMENTS = {
    "plain_linear": ("linear", 3, MatrixLayout(72, 67, BFLOAT16, groups=2)),
    "sample": ("sample", 14, 1100),
    "shared_key_attention": ("shared_key_attention", [(70, 31)]),
    "mla_attention": ("mla_attention", [(300, 1)], 2),
}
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
    "sums written over live stages": (*GEMM, "sync_block();  // Every copy", "//", WRONG),
    "weights past a ragged row": (*PLAIN, "depth < rows_ && i < columns_", "depth < rows_", "out of bounds"),
    "rows of another group": (*GROUPS, "groups + tile.expert", "groups", WRONG),
    "embedding past the row": (*EMBED, "column >= args.width", "column > args.width", "out of bounds"),
    "results overwritten while read": (*SAMPLE, "sync_block();  // The last", "//", "same barrier"),
    "adjusted before the copy": (*SAMPLE, "sync_block();  // Any thread", "//", WRONG),
    "read before the adjustment": (*SAMPLE, "sync_block();  // Now each", "//", WRONG),
    "mask of another row": (*SAMPLE, "masks + int64_t{blockIdx.x} *", "masks + 0 *", WRONG),
    "horizon one too near": (*SHARED, "first_row + 1 : keys", "first_row : keys", WRONG),
    "a query that does not see itself": (*PREFIX, "first_row + r + 1", "first_row + r", WRONG),
    "shared keys from the row's start": (
        *SHARED,
        "row_end - args.shared_dim",
        "row_end - args.shared_width",
        WRONG,
    ),
    "ranks summed before they are written": (*SHRINK, "  sync_block();", "", WRONG),
    "factors of another part": (*SHRINK, "* width + first) * depth", "* width) * depth", WRONG),
    "spans merged before they are summed": (*MERGE, "    sync_block();", "", WRONG),
}


def outcome(op):
    check = SelfCheck(dtype=BFLOAT16)
    try:
        name, *arguments = ARGUMENTS.get(op, [op])
        return "right" if getattr(check, name)(*arguments) <= check.tolerance else WRONG
    except OSError as error:
        return str(error)


@pytest.mark.parametrize(("op", "kernel", "file", "old", "new", "symptom"), MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_fails(gpu, tmp_path, op, kernel, file, old, new, symptom):
    with gpu.mutated(kernel, file, old, new, tmp_path):
        outcomes = [outcome(op) for gpu.controls.descending in (False, True)]
    assert any(symptom in found for found in outcomes), outcomes
    assert outcome(op) == "right"
