"""Decides where a model runs, and in which types."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import paddle

from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, DType, check_dtype
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.ops import builder, native, trust


@dataclass(frozen=True)
class Placement:
    """The device, types and layouts of a model. The default is float32 on the CPU, with [in, out] weights."""

    device: str = "cpu"
    activations: DType = FLOAT32
    cache: DType = FLOAT32
    panel_width: int | None = None
    stored: Mapping[str, StoredTensor] = field(default_factory=dict)
    bits: int | None = None  # Matrices are quantized to this many bits.
    use_int16: bool = False  # Towers and prefill run under `native.int16_gemm`.
    compact: bool = False  # bfloat16 panels take 12 bits a weight, for matrices that often meet few rows.
    keeps_quantized: bool = False  # What another tool quantized stays small, and is not decoded to floats.

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def weight_dtype(self, names: Iterable[str]) -> DType:
        """Returns the type of a matrix made of these tensors. On the CPU it keeps their stored type."""
        if self.on_gpu:
            return self.activations
        types = {self._float_type(self.stored[name]) for name in names if name in self.stored}
        return types.pop() if len(types) == 1 else FLOAT32

    def weight_bits(self, names: Iterable[str]) -> int | None:
        """Gives the bits of a matrix made of these tensors, or None if it holds floats.

        Rounding to 4 bits a second time would nearly double the error, so codes that our format cannot
        hold get 8 bits, whatever was asked for.
        """
        tensors = [self.stored[name] for name in names if name in self.stored]
        if not any(tensor.source_bits for tensor in tensors):
            return self.bits
        if self.bits is None and not (self.keeps_quantized and _is_mostly_quantized(tensors)):
            return None
        without_codes = [tensor for tensor in tensors if not tensor.has_4_bit_codes]
        if not without_codes:
            return 4
        if self.bits == 4 and all(tensor.source_bits != 4 for tensor in without_codes):
            return 4
        return 8

    def _float_type(self, tensor: StoredTensor) -> DType:
        is_decoded_exactly = tensor.source_bits and not self.keeps_quantized
        return FLOAT32 if tensor.bits or is_decoded_exactly else tensor.dtype


def _is_mostly_quantized(tensors: Sequence[StoredTensor]) -> bool:
    """Tells whether over half of the weights are quantized.

    A few parts in floats, such as experts that calibration missed, must not inflate a whole matrix.
    """
    quantized = sum(math.prod(tensor.shape) for tensor in tensors if tensor.source_bits)
    total = sum(math.prod(tensor.shape) for tensor in tensors)
    return quantized > total / 2


def choose_placement(device: str, dtype: str, stored: Mapping[str, StoredTensor]) -> Placement:
    """Resolves the predictor's `device` and `dtype` options."""
    check_dtype(dtype)
    gpus = native.gpus()
    # float32 asks for exact weights.
    placement = Placement(stored=stored, keeps_quantized=dtype != "float32")
    if device == "cpu" or (device == "auto" and not gpus):
        return _on_cpu(placement, dtype)
    if not gpus or device not in ("auto", "gpu", *gpus):
        found = ", ".join(gpus) if gpus else "no GPU (that needs paddlepaddle-gpu)"
        raise InputError(
            f"device must be auto, cpu, gpu or gpu:N, and Paddle finds {found}; got {brief(device)}"
        )
    return _on_gpu(placement, device if device in gpus else gpus[0], dtype)


def _on_cpu(placement: Placement, dtype: str) -> Placement:
    # float16 rounds 8 times finer than bfloat16, and keys and values do not need the range.
    placement = replace(placement, cache=BY_NAME.get(dtype, FLOAT16))
    kernels = native.library()
    if not kernels:
        return placement
    has_fast_int16 = builder.has_fast_int16(kernels.instruction_set)
    return replace(
        placement,
        panel_width=kernels.panel_width,
        compact=has_fast_int16,
        use_int16=has_fast_int16 and dtype != "float32",
    )


def _on_gpu(placement: Placement, gpu: str, dtype: str) -> Placement:
    trust.vet(gpu)
    has_bfloat16 = paddle.device.cuda.get_device_properties(gpu).major >= 8
    activations = BY_NAME.get(dtype, BFLOAT16 if has_bfloat16 else FLOAT16)
    return replace(placement, device=gpu, activations=activations, cache=activations)
