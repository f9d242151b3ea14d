"""bitsandbytes' NF4: weight = level[code] * absmax, for blocks that run across the flattened matrix.

With double quantization, each absmax is itself a byte that is decoded in the same way, plus an offset.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from fastdeploy_vl.checkpoint.prequantized.base import Module, PrequantizedTensor, finite_floats
from fastdeploy_vl.checkpoint.tensors import ELEMENT_TYPES, StoredTensor
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.validation import parse

STATE_SUFFIX = "weight.quant_state.bitsandbytes__nf4"

# NF4's levels, to two digits. Every layer stores them in full, and these tell whether its copy is sound.
_LEVELS = (-1, -0.7, -0.53, -0.39, -0.28, -0.18, -0.09, 0, 0.08, 0.16, 0.25, 0.34, 0.44, 0.56, 0.72, 1)
_LEVEL_TOLERANCE = 0.01
_BYTE_VALUES = 256

_Size = Annotated[int, Field(gt=0, lt=2**31)]


class _State(BaseModel):
    """The JSON that a layer's `quant_state` tensor holds."""

    quant_type: Literal["nf4"]
    shape: tuple[_Size, _Size]
    blocksize: _Size
    nested_blocksize: _Size | None = None
    nested_offset: FiniteFloat | None = None


@dataclass(frozen=True)
class DoubleQuantization:
    levels: StoredTensor
    absmax: StoredTensor
    block_size: int
    offset: float


@dataclass(frozen=True, kw_only=True)
class Nf4Tensor(PrequantizedTensor):
    codes: StoredTensor
    levels: StoredTensor
    absmax: StoredTensor
    state: StoredTensor
    block_size: int
    nested: DoubleQuantization | None

    @property
    def members(self) -> tuple[StoredTensor, ...]:
        nested = (self.nested.levels, self.nested.absmax) if self.nested else ()
        return self.codes, self.levels, self.absmax, self.state, *nested

    @property
    def encoding(self) -> str:
        return "NF4"

    def decoded_blocks(self) -> Iterator[tuple[slice, Array]]:
        # `quant_storage` may name any type, but the bytes are the same.
        stored = self.codes.elements().reshape(-1).view(np.uint8)
        level_pairs = self._levels_of_each_byte()
        absmax = self._absmax()
        inputs = self.shape[1]
        for rows in self.row_blocks():
            start = rows.start * inputs  # This is even, as `rows.start` is.
            end = rows.stop * inputs
            code_pairs = stored[start // 2 : (end + 1) // 2]
            values = level_pairs.take(code_pairs, axis=0).reshape(-1)[: end - start]
            values *= _per_element(absmax, self.block_size, start, end)
            yield rows, values.reshape(-1, inputs)

    def _levels_of_each_byte(self) -> Array:
        """Gives [256, 2]. A byte's high half comes first."""
        levels = finite_floats(self.levels)
        if not np.allclose(levels, _LEVELS, rtol=0, atol=_LEVEL_TOLERANCE):
            raise CheckpointError(f"{self.levels.name} is damaged: it does not hold the levels of NF4")
        high, low = np.divmod(np.arange(_BYTE_VALUES), len(levels))
        return np.stack([levels[high], levels[low]], axis=1)

    def _absmax(self) -> Array:
        if self.nested is None:
            absmax = finite_floats(self.absmax)
            if (absmax < 0).any():
                raise CheckpointError(f"{self.absmax.name} is damaged: it holds negative values")
            return absmax
        absmax = finite_floats(self.nested.levels).take(self.absmax.elements())
        absmax *= _per_element(finite_floats(self.nested.absmax), self.nested.block_size, 0, len(absmax))
        absmax += self.nested.offset
        return absmax


def _per_element(per_block: Array, block_size: int, start: int, end: int) -> Array:
    """Repeats each block's value for its elements from `start` up to `end`."""
    first, last = start // block_size, (end - 1) // block_size
    edges = np.clip(np.arange(first, last + 2) * block_size, start, end)
    return per_block[first : last + 1].repeat(np.diff(edges))


def take_nf4(module: Module) -> Nf4Tensor:
    stored_state = module.take(STATE_SUFFIX, ["U8"], (None,))
    state = _parse_state(stored_state)
    weights = math.prod(state.shape)
    blocks = math.ceil(weights / state.blocksize)

    codes = module.take("weight", ELEMENT_TYPES)
    element_bytes = ELEMENT_TYPES[codes.type_name].itemsize
    if math.prod(codes.shape) != math.ceil(weights / (2 * element_bytes)):
        raise CheckpointError(
            f"{codes.name} has shape {list(codes.shape)}, which does not hold the {list(state.shape)} "
            "codes that its quant_state declares"
        )

    nested = None
    if state.nested_blocksize is None or state.nested_offset is None:
        absmax = module.take("weight.absmax", shape=(blocks,))
    else:
        absmax = module.take("weight.absmax", ["U8"], (blocks,))
        nested = DoubleQuantization(
            module.take("weight.nested_quant_map", shape=(_BYTE_VALUES,)),
            module.take("weight.nested_absmax", shape=(math.ceil(blocks / state.nested_blocksize),)),
            state.nested_blocksize,
            state.nested_offset,
        )
    return Nf4Tensor(
        **module.weight_fields(codes, state.shape, source_bits=4),
        codes=codes,
        levels=module.take("weight.quant_map", shape=(len(_LEVELS),)),
        absmax=absmax,
        state=stored_state,
        block_size=state.blocksize,
        nested=nested,
    )


def _parse_state(tensor: StoredTensor) -> _State:
    try:
        values = json.loads(tensor.elements().tobytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{tensor.name} is damaged: it is not valid JSON ({error})") from None
    return parse(_State, values, tensor.name, CheckpointError)
