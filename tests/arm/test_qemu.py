"""Compares the kernels for Arm, under QEMU, with the portable x86 ones, which tests/ops checks."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fastdeploy_vl.ops import builder

ROOT = builder.source_folder()


def build_and_run(compiler, runner, program):
    """Returns the kernel's name and the values of each line that exercise.cc prints."""
    sources = [Path(__file__).with_name("exercise.cc"), *ROOT.glob("cpu/**/*.cc")]
    options = [*builder._OPTIONS, "-Werror", "-static", f"-I{ROOT}/include"]
    subprocess.run([compiler, *options, *sources, "-o", program], check=True)
    printed = subprocess.run([*runner, program], check=True, capture_output=True, text=True).stdout
    results = []
    for line in printed.splitlines():
        name, *values = line.split()
        results.append((name, np.array(values, float)))
    return results


def test_every_kernel_gives_the_same_numbers(tmp_path):
    with ThreadPoolExecutor() as pool:
        arm_job = pool.submit(build_and_run, "aarch64-linux-gnu-g++", ["qemu-aarch64"], tmp_path / "arm")
        x86_job = pool.submit(build_and_run, "g++", [], tmp_path / "x86")
    arm = arm_job.result()
    x86 = x86_job.result()
    declared = re.findall(r"FDVL_DECLARE_KERNEL\(cpu, (\w+)", (ROOT / "include/fdvl_ops.h").read_text())
    assert {name for name, _ in arm} == {prefix + name for name in declared for prefix in ("", "int16-")}
    for (name, found), (_, expected) in zip(arm, x86, strict=True):
        # Only Arm fuses its multiply-adds, which can tip the rounding to an integer or to 16 bits.
        tolerance = 1e-3 if name.startswith("int16-") or "attention" in name else 3e-5
        assert np.abs(found - expected).max() < tolerance * np.abs(expected).max(), name
