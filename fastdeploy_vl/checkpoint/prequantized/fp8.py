"""compressed-tensors' FP8: weight = e4m3 value * scale, with a scale per tensor, output or block."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fastdeploy_vl.checkpoint.prequantized.base import Module, PrequantizedTensor, finite_floats
from fastdeploy_vl.checkpoint.prequantized.settings import Method
from fastdeploy_vl.checkpoint.tensors import FP8_TYPE, StoredTensor
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import CheckpointError

_VALUE_OF_BYTE = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(FLOAT32)


@dataclass(frozen=True, kw_only=True)
class Fp8Tensor(PrequantizedTensor):
    codes: StoredTensor
    scales: StoredTensor
    block: tuple[int, int]  # This many outputs and inputs share a scale.

    @property
    def members(self) -> tuple[StoredTensor, ...]:
        return self.codes, self.scales

    @property
    def encoding(self) -> str:
        return f"FP8 {self.shape} {self.block}"

    def decoded_blocks(self) -> Iterator[tuple[slice, Array]]:
        codes = self.codes.elements().view(np.uint8)
        scales = finite_floats(self.scales).reshape(_grid(self.shape, self.block))
        block_of_output = np.arange(self.shape[0]) // self.block[0]
        block_of_input = np.arange(self.shape[1]) // self.block[1]
        for rows in self.row_blocks():
            own_scales = scales[block_of_output[rows]]
            if own_scales.shape[1] > 1:
                own_scales = own_scales.take(block_of_input, axis=1)
            yield rows, _VALUE_OF_BYTE.take(codes[rows]) * own_scales


def take_fp8(module: Module, method: Method) -> Fp8Tensor:
    codes = module.take("weight", [FP8_TYPE], (None, None))
    outputs, inputs = codes.shape
    scales = module.take("weight_scale")
    grid = (1, 1) if scales.shape in ((), (1,)) else scales.shape
    declared = {
        (min(block.outputs or outputs, outputs), min(block.inputs or inputs, inputs))
        for block in method.blocks
    }
    fitting = [block for block in declared if _grid(codes.shape, block) == grid]
    if len(fitting) != 1:
        raise CheckpointError(
            f"{scales.name} has shape {list(scales.shape)} for a weight of {list(codes.shape)}, which fits "
            f"{'several' if fitting else 'none'} of the config's strategies for FP8"
        )
    return Fp8Tensor(
        **module.weight_fields(codes, (outputs, inputs), source_bits=8),
        codes=codes,
        scales=scales,
        block=fitting[0],
    )


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    """Gives the number of blocks along each axis. The last ones may be smaller."""
    return math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1])
