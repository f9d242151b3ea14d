"""The kernels for Arm, under QEMU, against the portable x86 ones, which tests/ops checks."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fastdeploy_vl.ops import builder

ROOT = builder.source_folder()


def results(compiler, runner, program):
    sources = [Path(__file__).with_name("exercise.cc"), *ROOT.glob("cpu/**/*.cc")]
    options = [*builder._OPTIONS, "-Werror", "-static", f"-I{ROOT}/include"]
    subprocess.run([compiler, *options, *sources, "-o", program], check=True)
    printed = subprocess.run([*runner, program], check=True, capture_output=True, text=True).stdout
    return [(name, np.array(values, float)) for name, *values in map(str.split, printed.splitlines())]


def test_every_kernel_gives_the_same_numbers(tmp_path):
    builds = ["aarch64-linux-gnu-g++", "g++"], [["qemu-aarch64"], []], [tmp_path / "arm", tmp_path / "x86"]
    with ThreadPoolExecutor() as pool:
        arm, x86 = pool.map(results, *builds)
    declared = re.findall(r"FDVL_DECLARE_KERNEL\(cpu, (\w+)", (ROOT / "include/fdvl_ops.h").read_text())
    assert {name for name, _ in arm} == {prefix + name for name in declared for prefix in ("", "int16-")}
    for (name, found), (_, expected) in zip(arm, x86, strict=True):
        # Only Arm fuses its multiply-adds, which can tip the rounding to an integer or to 16 bits.
        tolerance = 1e-3 if name.startswith("int16-") or "attention" in name else 3e-5
        assert np.abs(found - expected).max() < tolerance * np.abs(expected).max(), name
