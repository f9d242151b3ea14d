"""A process holds one build of the kernels, so the other builds are tested in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastdeploy_vl.ops.builder import supported_instruction_sets

TESTS = Path(__file__).parents[1]
# The models with SAM would take minutes. Its kernel is among the ops' tests.
WITHOUT_SAM = "not hybrid and not deepseek-ocr"
GOLDEN_CASES = [f"{TESTS}/models/test_golden.py::test_batched", "-m", "not download", "-k", WITHOUT_SAM]
OP_TESTS = [
    f"{TESTS}/ops/test_{name}.py" for name in ("kernels", "contracts", "compact", "sampling", "int16")
]
SMALL_SIZES = "not (896 or long or 729)"  # emulated wide vectors are slow


def run_tests(selection, kernels, options=""):
    flags = f"{os.environ.get('FASTDEPLOY_VL_CXXFLAGS', '')} {options}"
    environment = os.environ | {"FASTDEPLOY_VL_KERNELS": kernels, "FASTDEPLOY_VL_CXXFLAGS": flags}
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *selection]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]


@pytest.mark.parametrize("instruction_set", supported_instruction_sets()[1:])
def test_lesser_instruction_sets(instruction_set):
    """Of two that differ only in their integer products, one takes just the tests of those."""
    twin = instruction_set in ("avx512", "avx2-vnni")
    run_tests([*OP_TESTS, "-k", "int16 or quantized"] if twin else OP_TESTS + GOLDEN_CASES, instruction_set)


@pytest.mark.skipif("avx512" in supported_instruction_sets(), reason="the real one is tested")
def test_the_geometry_of_avx512():
    run_tests([*OP_TESTS, "-k", SMALL_SIZES], "portable", "-O1 -DFDVL_PORTABLE_WIDE -Wno-psabi")


def test_the_references_alone():
    run_tests(GOLDEN_CASES, "reference")
