"""Compiles the kernels, and their binding against the stand-in for Paddle, into a shared library."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
INCLUDE = ROOT / "custom_ops" / "include"
_KERNELS = ROOT / "custom_ops" / "cuda"
_STAND_IN = Path(__file__).parent / "stand_in"
_PADDLE_HEADERS = "ext/op_meta_info.h", "ext/tensor_compat.h", "include/api.h", "include/tensor_utils.h"
_EMULATOR = ROOT / "tests" / "cuda" / "emulator"


def find_cuda_tool(name: str) -> Path:
    folders = [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    if home := os.environ.get("CUDA_HOME"):
        folders.insert(0, f"{home}/bin")
    found = shutil.which(name, path=os.pathsep.join(folders))
    if not found:
        raise FileNotFoundError(f"{name} was not found: install the CUDA toolkit, or set CUDA_HOME")
    return Path(found)


def for_gpu(architecture: int, folder: Path) -> Path:
    """Builds the library in `folder`, for a compute capability such as 90."""
    nvcc = find_cuda_tool("nvcc").resolve()
    command = [str(nvcc), f"-gencode=arch=compute_{architecture},code=sm_{architecture}"]
    compiler = [*command, "-O3", "-lineinfo", "-Xcompiler=-fPIC", f"-I{_KERNELS / 'platform'}"]
    # A toolkit from PyPI keeps its runtime in lib, where nvcc does not look.
    return _build(compiler, [*command, f"-L{nvcc.parents[1] / 'lib'}"], [], folder)


def for_emulator(folder: Path) -> Path:
    """Builds the library in `folder`, with the kernels compiled for the CPU emulator."""
    compiler = ["g++", "-x", "c++", "-O2", "-march=native", "-fPIC", "-fno-strict-aliasing", f"-I{_EMULATOR}"]
    return _build(compiler, ["g++"], [_EMULATOR / "device.cc", _EMULATOR / "memory.cc"], folder)


def _write_paddle_headers(folder: Path) -> None:
    """Writes the headers that the binding includes from Paddle. Each leads to the stand-in's."""
    for name in _PADDLE_HEADERS:
        header = folder / "paddle" / "phi" / "api" / name
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text('#include "paddle_api.h"\n')


def _build(compiler: Sequence[str], linker: Sequence[str], extras: Sequence[Path], folder: Path) -> Path:
    """Compiles the CUDA kernels and `extras` with `compiler`, and the other sources with g++."""
    _write_paddle_headers(folder)
    includes = [f"-I{path}" for path in (folder, _STAND_IN, _KERNELS / "platform")]
    host = ["g++", "-O1", "-fPIC", "-DFDVL_WITH_CUDA", *includes]
    commands = dict.fromkeys([*sorted(_KERNELS.glob("*.cu")), *extras], compiler)
    for sources in (_KERNELS.with_name("paddle"), _KERNELS.with_name("cpu"), _STAND_IN):
        commands |= dict.fromkeys(sorted(sources.rglob("*.cc")), host)

    def compile_one(source: Path) -> str:
        target = str(folder / f"{source.parent.name}_{source.name}.o")
        subprocess.run(
            [*commands[source], "-std=c++17", f"-I{INCLUDE}", "-c", str(source), "-o", target], check=True
        )
        return target

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, commands))
    library = folder / "kernels.so"
    subprocess.run([*linker, "-shared", *objects, "-o", str(library)], check=True)
    return library
