"""Compiles the custom ops for the installed Paddle and this processor, once, without importing Paddle."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.progress import progress_bar
from fastdeploy_vl.core.runtime import paddle_folder

_AVX2_FLAGS = {"avx2", "fma", "f16c"}
_AVX2_OPTIONS = ["-mavx2", "-mfma", "-mf16c"]
_AVX512_FLAGS = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AVX512_OPTIONS = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"]
# Each set has the processor flags that it needs, and its compiler options. The best set comes first.
INSTRUCTION_SETS: dict[str, tuple[set[str], list[str]]] = {
    "avx512-vnni": (_AVX512_FLAGS | {"avx512_vnni"}, [*_AVX512_OPTIONS, "-DFDVL_VNNI"]),
    "avx512": (_AVX512_FLAGS, _AVX512_OPTIONS),
    "avx2-vnni": (_AVX2_FLAGS | {"avx_vnni"}, [*_AVX2_OPTIONS, "-DFDVL_VNNI"]),
    "avx2": (_AVX2_FLAGS, _AVX2_OPTIONS),
    "portable": (set(), []),
}
# Contraction is off. The sources say where to fuse, which keeps results independent of tile shapes.
_OPTIONS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-pthread",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-Wall",
    "-Wextra",
]
_MAX_JOBS = 8
_SUFFIXES = (".h", ".cc", ".cuh", ".cu")


class BuildError(FastDeployVLError):
    """The ops could not be compiled."""


def source_folder() -> Path:
    """Returns the kernels' sources, which lie inside an installed package, and beside it in a checkout."""
    packaged = Path(__file__).parent / "sources"
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "custom_ops"


def supported_instruction_sets() -> list[str]:
    flags = host.cpu_flags()
    return [name for name, (needed, _) in INSTRUCTION_SETS.items() if needed <= flags]


def has_fast_int16(instruction_set: str) -> bool:
    """Tells whether the int16 GEMM and compact panels pay. Older cores have too few integer units."""
    if instruction_set.endswith("vnni"):
        return True
    # Without VNNI, the flag `vaes` tells Zen 3 from its forerunners.
    return instruction_set != "portable" and "vaes" in host.cpu_flags()


@dataclass(frozen=True)
class Cuda:
    """The commands and options that add the CUDA kernels to a build."""

    compiler: Sequence[str]  # the command that compiles a .cu file
    platform: Path  # the folder with primitives.cuh and gpu_tensors.h
    binding_options: Sequence[str]
    link_options: Sequence[str]


def find_nvcc() -> Path:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [f"{home}/bin" for home in homes if home]
    folders += [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    if not found:
        raise BuildError("nvcc was not found: install the CUDA toolkit of Paddle's version, or set CUDA_HOME")
    return Path(found).resolve()


def _toolkit_of(nvcc: Path) -> Path:
    """Returns the folder with nvcc's headers and libraries. It asks nvcc, which may be a wrapper."""
    dry_run = _run([str(nvcc), "--dryrun", "-E", "unread.cu"])
    match = re.search(r"^#\$ TOP=(.+)$", dry_run, re.MULTILINE)
    top = Path(match[1].strip()).resolve() if match else nvcc.parents[1]
    for home in (top, *top.glob("targets/*")):
        if (home / "include/cuda.h").exists():
            return home
    return nvcc.parents[1]


def cuda_for(architectures: Sequence[int]) -> Cuda:
    """Returns the CUDA part of a build for these compute capabilities, such as 80 and 90."""
    nvcc = find_nvcc()
    home = _toolkit_of(nvcc)
    headers = [home / "include", home / "include" / "cccl"]  # Paddle needs Thrust, which CUDA 13 moved.
    includes = [f"-isystem{folder}" for folder in headers if folder != Path("/usr/include")]
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in sorted(set(architectures))]
    user_options = _arguments_in("FASTDEPLOY_VL_NVCCFLAGS")
    return Cuda(
        compiler=[str(nvcc), "-std=c++17", "-O3", "-Xcompiler=-fPIC", *targets, *user_options],
        platform=source_folder() / "cuda" / "platform",
        binding_options=["-DPADDLE_WITH_CUDA", *includes],
        link_options=[f"-L{home / 'lib64'}", f"-L{home / 'lib'}", "-lcudart_static", "-ldl", "-lrt"],
    )


def build(instruction_set: str, cuda: Cuda | None = None) -> Path:
    """Returns the path of the library, which is compiled first unless the cache has it."""
    _, set_options = INSTRUCTION_SETS[instruction_set]
    options = [*_OPTIONS, *set_options, *_arguments_in("FASTDEPLOY_VL_CXXFLAGS")]
    if instruction_set == "avx512-vnni" and "AuthenticAMD" in host.cpu_flags():
        options.append("-DFDVL_WINOGRAD")  # These cores add on four pipes and multiply on two; see int16.h.
    folder = host.cache_folder() / "ops"
    variant = f"{instruction_set}-cuda" if cuda else instruction_set
    library = folder / f"{variant}-{_fingerprint(options, cuda)}.so"
    if _is_whole(library):
        return library
    compiler = _find_compiler()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "build.lock"):
            for leftover in folder.glob("tmp*"):  # A build that was killed leaves these.
                shutil.rmtree(leftover, ignore_errors=True)
            if not _is_whole(library):
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    built = _compile([*compiler, *options], cuda, Path(scratch))
                    library.with_suffix(".sha256").write_text(digest_of(built))
                    built.replace(library)
    except OSError as error:
        raise BuildError(
            f"cannot build in {folder} ({error}); set FASTDEPLOY_VL_CACHE to another folder"
        ) from error
    return library


def _is_whole(library: Path) -> bool:
    """Checks the library's digest. Loading one that a full disk or a crash cut off would kill the process."""
    try:
        return library.with_suffix(".sha256").read_bytes() == digest_of(library).encode()
    except OSError:
        return False


def _fingerprint(options: Sequence[str], cuda: Cuda | None) -> str:
    """Returns a digest of all that decides a build: options, platform, Paddle's version and the sources."""
    digest = hashlib.sha256(repr((options, cuda, platform.machine(), platform.libc_ver())).encode())
    folders = [source_folder() / name for name in ("include", "cpu", "paddle")]
    if cuda:
        folders += [source_folder() / "cuda", cuda.platform]
    sources = [path for folder in folders for path in sorted(folder.rglob("*")) if path.suffix in _SUFFIXES]
    for path in [paddle_folder() / "version" / "__init__.py", *sources]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _arguments_in(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"{variable} cannot be split into arguments: {error}") from None


def _find_compiler() -> list[str]:
    if chosen := _arguments_in("CXX"):
        if not shutil.which(chosen[0]):
            raise BuildError(f"CXX names {chosen[0]}, which was not found")
        return chosen
    for name in ("g++", "clang++", "c++"):
        if shutil.which(name):
            return [name]
    raise BuildError(
        "no C++ compiler was found: install g++ (on Debian or Ubuntu, `apt install g++`) or set CXX"
    )


def _compile(compiler: Sequence[str], cuda: Cuda | None, scratch: Path) -> Path:
    paddle = paddle_folder()
    root = source_folder()
    binding = [*compiler, "-isystem", str(paddle / "include")]
    if sys.platform == "darwin":
        linking = ["-undefined", "dynamic_lookup"]
    else:
        linking = [f"-L{paddle / 'base'}", f"-L{paddle / 'libs'}", "-Wl,--no-as-needed", "-l:libpaddle.so"]
    commands: dict[Path, Sequence[str]] = {}  # The slowest sources come first.
    if cuda:
        commands |= dict.fromkeys(sorted(root.glob("cuda/*.cu")), (*cuda.compiler, f"-I{cuda.platform}"))
        binding += ["-DFDVL_WITH_CUDA", f"-I{cuda.platform}", *cuda.binding_options]
        linking += cuda.link_options
    commands |= dict.fromkeys(sorted(root.glob("paddle/*.cc")), binding)
    commands |= dict.fromkeys(sorted(root.glob("cpu/**/*.cc")), compiler)

    library = scratch / "ops.so"
    with progress_bar("Compiling the kernels (first use only)", len(commands) + 1) as advance:

        def compile_one(source: Path) -> str:
            target = str(scratch / f"{source.parent.name}_{source.stem}.o")
            _run([*commands[source], f"-I{root / 'include'}", "-c", str(source), "-o", target], scratch)
            advance(1)
            return target

        with ThreadPoolExecutor(min(host.usable_cores(), _MAX_JOBS)) as pool:
            objects = list(pool.map(compile_one, commands))
        _run([*compiler, "-shared", *objects, *linking, "-o", str(library)], scratch)
    return library


def _run(command: Sequence[str], scratch: Path | None = None) -> str:
    """Returns what the command wrote to stderr. Its temporary files go to `scratch`."""
    variables = dict(os.environ)
    if scratch:
        variables["TMPDIR"] = str(scratch)
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=variables)
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"{command[0]} failed: {cause}")
    return result.stderr
