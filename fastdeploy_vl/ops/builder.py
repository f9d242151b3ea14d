"""Compiles the custom ops for the installed Paddle and this processor, once. Does not import Paddle."""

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

_AVX2 = {"avx2", "fma", "f16c"}, ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = (
    {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
)
# Best first: the processor flags that each needs, and its compiler options.
INSTRUCTION_SETS: dict[str, tuple[set[str], list[str]]] = {
    "avx512-vnni": (_AVX512[0] | {"avx512_vnni"}, [*_AVX512[1], "-DFDVL_VNNI"]),
    "avx512": _AVX512,
    "avx2-vnni": (_AVX2[0] | {"avx_vnni"}, [*_AVX2[1], "-DFDVL_VNNI"]),
    "avx2": _AVX2,
    "portable": (set(), []),
}
# No contraction: the sources say where to fuse, which keeps results independent of tile shapes.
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
    """Inside the package once installed; beside it in a checkout."""
    packaged = Path(__file__).parent / "sources"
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "custom_ops"


def supported_instruction_sets() -> list[str]:
    flags = host.cpu_flags()
    return [name for name, (needed, _) in INSTRUCTION_SETS.items() if needed <= flags]


def has_quick_integers(instruction_set: str) -> bool:
    """Whether int16 products and compact panels pay. They need more integer units than older cores have.

    Without VNNI, the flag `vaes` tells Zen 3 from its forerunners.
    """
    return instruction_set.endswith("vnni") or (instruction_set != "portable" and "vaes" in host.cpu_flags())


@dataclass(frozen=True)
class Cuda:
    """How the CUDA kernels join a build."""

    compiler: Sequence[str]  # the command that compiles a .cu file
    platform: Path  # the folder with primitives.cuh and gpu_tensors.h
    binding_options: Sequence[str]
    link_options: Sequence[str]


def find_nvcc() -> Path:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*(f"{home}/bin" for home in homes if home), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    if not (found := shutil.which("nvcc", path=os.pathsep.join(folders))):
        raise BuildError("nvcc was not found: install the CUDA toolkit of Paddle's version, or set CUDA_HOME")
    return Path(found).resolve()


def _toolkit_of(nvcc: Path) -> Path:
    """Where its headers and libraries are. nvcc is asked, since the one on PATH may be a wrapper."""
    said = re.search(r"^#\$ TOP=(.+)$", _run([str(nvcc), "--dryrun", "-E", "unread.cu"]), re.MULTILINE)
    top = Path(said[1].strip()).resolve() if said else nvcc.parents[1]
    return next(
        (home for home in (top, *top.glob("targets/*")) if (home / "include/cuda.h").exists()),
        nvcc.parents[1],
    )


def cuda_for(architectures: Sequence[int]) -> Cuda:
    """For compute capabilities such as 80 and 90."""
    nvcc = find_nvcc()
    home = _toolkit_of(nvcc)
    headers = home / "include", home / "include" / "cccl"  # Paddle needs Thrust, which CUDA 13 moved
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in sorted(set(architectures))]
    return Cuda(
        [
            str(nvcc),
            "-std=c++17",
            "-O3",
            "-Xcompiler=-fPIC",
            *targets,
            *_arguments_in("FASTDEPLOY_VL_NVCCFLAGS"),
        ],
        source_folder() / "cuda" / "platform",
        [
            "-DPADDLE_WITH_CUDA",
            *(f"-isystem{folder}" for folder in headers if folder != Path("/usr/include")),
        ],
        [f"-L{home / 'lib64'}", f"-L{home / 'lib'}", "-lcudart_static", "-ldl", "-lrt"],
    )


def build(instruction_set: str, cuda: Cuda | None = None) -> Path:
    """The path of the library, compiled first unless the cache has it."""
    options = [*_OPTIONS, *INSTRUCTION_SETS[instruction_set][1], *_arguments_in("FASTDEPLOY_VL_CXXFLAGS")]
    if instruction_set == "avx512-vnni" and "AuthenticAMD" in host.cpu_flags():
        options.append("-DFDVL_WINOGRAD")  # These cores add on four pipes and multiply on two; see int16.h.
    folder = host.cache_folder() / "ops"
    library = folder / f"{instruction_set}{'-cuda' if cuda else ''}-{_fingerprint(options, cuda)}.so"
    if _is_whole(library):
        return library
    compiler = _find_compiler()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "build.lock"):
            for leftover in folder.glob("tmp*"):  # of a build that was killed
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
    """Loading one that a full disk or a crash has cut off would kill the process."""
    try:
        return library.with_suffix(".sha256").read_bytes() == digest_of(library).encode()
    except OSError:
        return False


def _fingerprint(options: Sequence[str], cuda: Cuda | None) -> str:
    digest = hashlib.sha256(repr((options, cuda, platform.machine(), platform.libc_ver())).encode())
    folders = [source_folder() / name for name in ("include", "cpu", "paddle")]
    folders += [source_folder() / "cuda", cuda.platform] if cuda else []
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
    paddle, root = paddle_folder(), source_folder()
    binding = [*compiler, "-isystem", str(paddle / "include")]
    if sys.platform == "darwin":
        linking = ["-undefined", "dynamic_lookup"]
    else:
        linking = [f"-L{paddle / 'base'}", f"-L{paddle / 'libs'}", "-Wl,--no-as-needed", "-l:libpaddle.so"]
    commands: dict[Path, Sequence[str]] = {}  # the slowest first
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
    variables = os.environ | ({"TMPDIR": str(scratch)} if scratch else {})
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=variables)
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"{command[0]} failed: {cause}")
    return result.stderr
