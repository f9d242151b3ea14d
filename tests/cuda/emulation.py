"""Builds the CUDA kernels for the emulator, and makes the ops take it for a GPU."""

import contextlib
import ctypes
import shutil
import subprocess
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import paddle
import pytest

from fastdeploy_vl.core.arrays import to_array, to_tensor
from fastdeploy_vl.ops import builder, native, trust
from fastdeploy_vl.ops.selfcheck import SelfCheck

GPU = "gpu:0"
OPS = set(trust.cases(SelfCheck()))
PLATFORM = Path(__file__).parent / "emulator"
_SUBSTITUTABLE = (
    "embed",
    "linear",
    "mla_attention",
    "norm",
    "sample",
    "shared_key_attention",
    "varlen_attention",
)  # as in substitutes.cc
_WRITTEN_ARGUMENTS = {"rotate_qk": {0}, "rope_cache": {2, 3}, "mla_rope_cache": {5}}
_LARGEST_GUARDED = 1 << 30  # elements; a larger tensor is a mapping that must stay untouched


def compiler():
    """A misaligned access traps, as it does on a GPU."""
    _, instructions = builder.INSTRUCTION_SETS[builder.supported_instruction_sets()[0]]
    traps = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
    return ["g++", "-std=c++17", "-O2", "-fPIC", "-fno-strict-aliasing", *traps, *instructions, "-x", "c++"]


class Controls(ctypes.Structure):
    """`EmulatorControls` of device.h."""

    _fields_ = (
        ("enabled", ctypes.c_int64),
        ("descending", ctypes.c_int64),
        ("launches", ctypes.c_int64),
        ("refused_launch", ctypes.c_int64),
        ("device", ctypes.c_int64),
        ("replays", ctypes.c_int64),
        ("widest", ctypes.c_int64),
        ("device_error", ctypes.c_char_p),
        ("code_error", ctypes.c_char_p),
    )


class Emulator:
    def __init__(self):
        runtime = [f"-I{builder.source_folder() / 'include'}", *map(str, sorted(PLATFORM.glob("*.cc")))]
        wraps = [f"-Wl,--wrap=fdvl_cuda_{name}" for name in _SUBSTITUTABLE]
        cuda = builder.Cuda(compiler(), PLATFORM, [], [*runtime, *wraps])
        self.library = native.Library(builder.supported_instruction_sets()[0], cuda)
        self.controls = Controls.in_dll(self.library.functions, "emulator_controls")
        self.library.functions.emulator_allocate_on.restype = ctypes.c_void_p
        self.ran = Counter()  # by op, the calls that launched a kernel
        self._call = native.call

    @contextlib.contextmanager
    def as_gpu(self):
        """Every tensor is on a GPU that trusts all its kernels."""
        self.library.trusted, self.library.declined = {GPU: set(OPS)}, set()
        self.library.device_errors.clear()
        self.ran.clear()
        self.controls.launches = self.controls.replays = self.controls.widest = 0
        native._announce_reference.cache_clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(native, "gpu_of", lambda tensor: GPU)
            patch.setattr(native, "call", self._guarded_call)
            self.controls.enabled = True
            try:
                yield self
            finally:
                self.controls.enabled = self.controls.descending = self.controls.refused_launch = (
                    self.controls.device
                ) = 0
                self.controls.device_error = self.controls.code_error = None

    @contextlib.contextmanager
    def mutated(self, kernel, edited, old, new, folder):
        """`kernel` comes from a copy of its sources, with the one `old` in the file `edited` made `new`."""
        sources = shutil.copytree(builder.source_folder() / "cuda", folder / "cuda")
        text = (sources / edited).read_text()
        assert text.count(old) == 1, f"{edited} has changed, and this mutation must follow"
        (sources / edited).write_text(text.replace(old, new))
        includes = f"-I{PLATFORM}", f"-I{builder.source_folder() / 'include'}"
        linking = "-x", "none", self.library.path, "-shared", "-Wl,-Bsymbolic", "-o", folder / "mutant.so"
        subprocess.run([*compiler(), "-O0", "-w", *includes, sources / f"{kernel}.cu", *linking], check=True)
        mutant = getattr(ctypes.CDLL(str(folder / "mutant.so")), f"fdvl_cuda_{kernel}")
        substitute = ctypes.c_void_p.in_dll(self.library.functions, f"substitute_{kernel}")
        substitute.value = ctypes.cast(mutant, ctypes.c_void_p).value
        try:
            yield
        finally:
            substitute.value = None

    def _guarded_call(self, name, *arguments):
        """Runs the op on guarded copies of its inputs, of which it may change only those it owns."""
        copies = (
            arguments if native.RECORDING.get() else list(map(self._guarded, arguments))
        )  # a graph keeps addresses
        launches = self.controls.launches
        outputs = self._call(name, *copies)
        self.ran[name] += self.controls.launches > launches
        for index, (original, copy) in enumerate(zip(arguments, copies, strict=True)):
            if not isinstance(original, paddle.Tensor) or copy is original:
                continue
            contents = to_array(copy).tobytes()
            if index in _WRITTEN_ARGUMENTS.get(name, ()):
                assert original.is_contiguous(), "Paddle would lose this write"
                ctypes.memmove(original.data_ptr(), contents, len(contents))
            else:
                assert contents == to_array(original).tobytes(), f"{name} changed its argument {index}"
        return outputs

    def _guarded(self, value):
        if isinstance(value, list):
            return list(map(self._guarded, value))
        if not isinstance(value, paddle.Tensor) or not 0 < np.prod(value.shape) < _LARGEST_GUARDED:
            return value
        return self.copy_to(self.device_of(value), to_array(value))

    def device_of(self, tensor):
        """The device whose memory the tensor lies in. Paddle's own memory counts as the current one's."""
        owner = self.library.functions.emulator_owner_of(ctypes.c_void_p(tensor.data_ptr()))
        return owner if owner >= 0 else self.controls.device

    def copy_to(self, device, array):
        """Returns a tensor in guarded memory of the device."""
        functions = self.library.functions
        address = functions.emulator_allocate_on(device, ctypes.c_size_t(array.nbytes))
        memory = (ctypes.c_char * array.nbytes).from_address(address)
        weakref.finalize(memory, functions.emulator_release, ctypes.c_void_p(address)).atexit = False
        copy = np.frombuffer(memory, array.dtype).reshape(array.shape)
        copy[...] = array
        return to_tensor(copy)
