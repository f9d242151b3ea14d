"""Compiles the CUDA kernels alone into a shared library."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
INCLUDE = ROOT / "custom_ops" / "include"
_KERNELS = ROOT / "custom_ops" / "cuda"
_EMULATOR = ROOT / "tests" / "cuda" / "emulator"


def find_cuda_tool(name: str) -> Path:
    home = os.environ.get("CUDA_HOME")
    folders = [*([f"{home}/bin"] if home else []), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    if not (found := shutil.which(name, path=os.pathsep.join(folders))):
        raise FileNotFoundError(f"{name} was not found: install the CUDA toolkit, or set CUDA_HOME")
    return Path(found)


def for_gpu(architecture: int, folder: Path) -> Path:
    """`architecture` is a compute capability such as 90."""
    nvcc = find_cuda_tool("nvcc").resolve()
    command = [str(nvcc), f"-gencode=arch=compute_{architecture},code=sm_{architecture}"]
    compiler = [*command, "-O3", "-lineinfo", "-Xcompiler=-fPIC", f"-I{_KERNELS / 'platform'}"]
    # A toolkit from PyPI keeps its runtime in lib, where nvcc does not look.
    return _build(compiler, [*command, f"-L{nvcc.parents[1] / 'lib'}"], [], folder)


def for_emulator(folder: Path) -> Path:
    compiler = ["g++", "-x", "c++", "-O2", "-fPIC", "-fno-strict-aliasing", f"-I{_EMULATOR}"]
    return _build(compiler, ["g++"], [_EMULATOR / "device.cc", _EMULATOR / "memory.cc"], folder)


def _build(compiler: Sequence[str], linker: Sequence[str], extras: Sequence[Path], folder: Path) -> Path:
    def compile_one(source: Path) -> str:
        target = str(folder / f"{source.name}.o")
        subprocess.run([*compiler, "-std=c++17", f"-I{INCLUDE}", "-c", str(source), "-o", target], check=True)
        return target

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, [*sorted(_KERNELS.glob("*.cu")), *extras]))
    library = folder / "kernels.so"
    subprocess.run([*linker, "-shared", *objects, "-o", str(library)], check=True)
    return library
