"""GPTQ, AWQ and compressed-tensors' W4A16: weight = (code - zero point) * scale, for groups of inputs.

All three pack eight codes into an int32 word. They differ in the axis and the order of the packing.

A code is a weight's 4-bit integer. A matrix is [out, in], so `rows` is a range of its outputs. Each `take_`
function removes one layer's tensors from the checkpoint's, checks them, and returns them as one weight.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastdeploy_vl.checkpoint.prequantized.base import Module, PrequantizedTensor, finite_floats
from fastdeploy_vl.checkpoint.prequantized.settings import Grouping, Method
from fastdeploy_vl.checkpoint.tensors import WORD_TYPE, StoredTensor
from fastdeploy_vl.core import quantization
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.quantization import CODES_PER_WORD, pack_nibbles, unpack_nibbles

_SYMMETRIC_ZERO = 8
_INDEX_TYPES = ("I32", "I64")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Eight consecutive outputs lie at these places in their word.


@dataclass(frozen=True)
class Groups:
    """Says how one matrix's inputs are grouped."""

    size: int
    symmetric: bool
    permutation: StoredTensor | None  # This has the group of each input, if groups are not consecutive.


@dataclass(frozen=True, kw_only=True)
class Int4Tensor(PrequantizedTensor):
    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    groups: Groups
    zero_offset: int = 0

    @abstractmethod
    def _code_words(self, stored: Array, rows: slice) -> Array:
        """Gives [rows, words] from all stored codes. A word has consecutive inputs, lowest bits first."""

    @abstractmethod
    def _scales(self) -> Array:
        """Gives float32 [out, groups]."""

    @abstractmethod
    def _zero_points(self) -> Array:
        """Gives integers [out, groups]."""

    @property
    def has_4_bit_codes(self) -> bool:
        """Tells whether the codes can be repacked into `core.quantization`'s format without rounding again.

        They can if each of that format's groups lies within one group of the checkpoint.
        """
        is_aligned = self.groups.size % quantization.GROUP == 0 or self.groups.size == self.shape[1]
        return is_aligned and self.groups.permutation is None

    @property
    def members(self) -> tuple[StoredTensor, ...]:
        return tuple(filter(None, (self.codes, self.scales, self.zeros, self.groups.permutation)))

    @property
    def encoding(self) -> str:
        return f"{type(self).__name__} {self.shape} {self.groups.size} {self.zero_offset}"

    def decoded_blocks(self) -> Iterator[tuple[slice, Array]]:
        stored = self.codes.elements()
        scales = self._scales()
        zero_points = self._checked_zero_points()
        groups = self._group_of_each_input()
        for rows in self.row_blocks():
            values = unpack_nibbles(self._code_words(stored, rows))[:, : self.shape[1]].astype(FLOAT32)
            values -= zero_points[rows].take(groups, axis=1)
            values *= scales[rows].take(groups, axis=1)
            yield rows, values

    def words(self, bits: int) -> Array:
        if bits != 4 or not self.has_4_bit_codes:
            return super().words(bits)
        stored = self.codes.elements()
        scales = self._scales()
        zero_points = self._checked_zero_points()
        groups = self._group_of_each_input()[:: quantization.GROUP]
        words = self.empty_words(bits)
        for rows in self.row_blocks():
            codes = self._code_words(stored, rows)
            try:
                words[:, rows] = quantization.repack(
                    codes, scales[rows].take(groups, axis=1), zero_points[rows].take(groups, axis=1)
                )
            except ValueError as error:
                raise CheckpointError(f"{self.scales.name} is damaged: {error}") from None
        return words

    def _group_of_each_input(self) -> Array:
        if self.groups.permutation is not None:
            return self.groups.permutation.elements()
        return np.arange(self.shape[1]) // self.groups.size

    def _checked_zero_points(self) -> Array:
        """Returns the zero points, and rejects any that contradict a symmetric config.

        GPTQ has two conventions that differ by one, so this also finds a config that names the wrong one.
        """
        zero_points = self._zero_points()
        if self.zeros and self.groups.symmetric and (zero_points != _SYMMETRIC_ZERO).any():
            raise CheckpointError(
                f"{self.zeros.name} has zero points other than {_SYMMETRIC_ZERO}, but the config says that "
                "the quantization is symmetric: one of them is damaged, or the format is mislabelled"
            )
        return zero_points


@dataclass(frozen=True, kw_only=True)
class GptqTensor(Int4Tensor):
    """`qweight` is [in / 8, out], `scales` [groups, out] and `qzeros` [groups, out / 8]."""

    def _code_words(self, stored: Array, rows: slice) -> Array:
        return stored[:, rows].T

    def _scales(self) -> Array:
        return finite_floats(self.scales).T

    def _zero_points(self) -> Array:
        assert self.zeros
        stored = unpack_nibbles(self.zeros.elements())[:, : self.shape[0]]
        # A zero point of 0 wraps around to 15 when the writer subtracts one.
        zero_points: Array = (stored + self.zero_offset) & 0xF
        return zero_points.T


@dataclass(frozen=True, kw_only=True)
class AwqTensor(Int4Tensor):
    """`qweight` is [in, out / 8], `scales` [groups, out] and `qzeros` [groups, out / 8]."""

    def _code_words(self, stored: Array, rows: slice) -> Array:
        words = stored[:, rows.start // CODES_PER_WORD : rows.stop // CODES_PER_WORD]
        return pack_nibbles(_unpack_awq(words).T)

    def _scales(self) -> Array:
        return finite_floats(self.scales).T

    def _zero_points(self) -> Array:
        assert self.zeros
        return _unpack_awq(self.zeros.elements()).T


def _unpack_awq(words: Array) -> Array:
    interleaved = unpack_nibbles(words).reshape(len(words), -1, CODES_PER_WORD)
    return interleaved[:, :, _AWQ_PLACES].reshape(len(words), -1)


@dataclass(frozen=True, kw_only=True)
class W4a16Tensor(Int4Tensor):
    """`weight_packed` is [out, in / 8], `weight_scale` [out, groups], and zero points [out / 8, groups]."""

    def _code_words(self, stored: Array, rows: slice) -> Array:
        return stored[rows]

    def _scales(self) -> Array:
        return finite_floats(self.scales)

    def _zero_points(self) -> Array:
        if self.zeros is None:
            return np.full(self.scales.shape, _SYMMETRIC_ZERO, np.uint8)
        return unpack_nibbles(self.zeros.elements().T)[:, : self.shape[0]].T


def take_gptq(module: Module, method: Method) -> GptqTensor:
    codes = module.take("qweight", [WORD_TYPE], (None, None))
    inputs = codes.shape[0] * CODES_PER_WORD
    outputs = codes.shape[1]
    scales = module.take("scales", shape=(None, outputs))
    count = scales.shape[0]
    zeros = module.take("qzeros", [WORD_TYPE], (count, _word_count(outputs)))
    groupings = _groupings_that_fit(method, scales, count, inputs)
    return GptqTensor(
        **module.weight_fields(codes, (outputs, inputs), source_bits=4),
        codes=codes,
        scales=scales,
        zeros=zeros,
        groups=_take_groups(module, "g_idx", groupings, inputs),
        zero_offset=method.zero_offset,
    )


def take_awq(module: Module, method: Method) -> AwqTensor:
    codes = module.take("qweight", [WORD_TYPE], (None, None))
    inputs = codes.shape[0]
    outputs = codes.shape[1] * CODES_PER_WORD
    scales = module.take("scales", shape=(None, outputs))
    count = scales.shape[0]
    zeros = module.take("qzeros", [WORD_TYPE], (count, _word_count(outputs)))
    groupings = _groupings_that_fit(method, scales, count, inputs)
    return AwqTensor(
        **module.weight_fields(codes, (outputs, inputs), source_bits=4),
        codes=codes,
        scales=scales,
        zeros=zeros,
        groups=_take_groups(module, "g_idx", groupings, inputs),
    )


def take_w4a16(module: Module, method: Method) -> W4a16Tensor:
    outputs, inputs = module.take("weight_shape", _INDEX_TYPES, (2,)).elements().tolist()
    codes = module.take("weight_packed", [WORD_TYPE], (outputs, _word_count(inputs)))
    scales = module.take("weight_scale", shape=(outputs, None))
    count = scales.shape[1]
    groupings = _groupings_that_fit(method, scales, count, inputs)
    zeros = None
    if module.peek("weight_zero_point") or not any(grouping.symmetric for grouping in groupings):
        zeros = module.take("weight_zero_point", [WORD_TYPE], (_word_count(outputs), count))
    return W4a16Tensor(
        **module.weight_fields(codes, (outputs, inputs), source_bits=4),
        codes=codes,
        scales=scales,
        zeros=zeros,
        groups=_take_groups(module, "weight_g_idx", groupings, inputs),
    )


def _word_count(codes: int) -> int:
    return math.ceil(codes / CODES_PER_WORD)


def _group_size(grouping: Grouping, inputs: int) -> int:
    return min(grouping.size or inputs, inputs)


def _groupings_that_fit(method: Method, scales: StoredTensor, count: int, inputs: int) -> list[Grouping]:
    """Gives the config's groupings that make `count` groups. The last group may be shorter."""
    fitting = []
    for grouping in method.groupings:
        if math.ceil(inputs / _group_size(grouping, inputs)) == count:
            fitting.append(grouping)
    sizes = {_group_size(grouping, inputs) for grouping in fitting}
    if len(sizes) != 1:
        raise CheckpointError(
            f"{scales.name} has {count} groups for {inputs} inputs, which fits "
            f"{'several' if sizes else 'none'} of the config's group sizes for 4 bits"
        )
    return fitting


def _take_groups(module: Module, index_suffix: str, groupings: list[Grouping], inputs: int) -> Groups:
    """Returns a matrix's groups. The tensor `index_suffix`, if there is one, has the group of each input."""
    size = _group_size(groupings[0], inputs)
    symmetric = all(grouping.symmetric for grouping in groupings)
    needs_index = size < inputs and all(grouping.permuted for grouping in groupings)
    if not needs_index and not module.peek(index_suffix):
        return Groups(size, symmetric, None)

    index = module.take(index_suffix, _INDEX_TYPES, (inputs,))
    groups = index.elements()
    in_order = np.arange(inputs) // size
    # compressed-tensors creates its index full of -1.
    is_unset = index_suffix == "weight_g_idx" and (groups == -1).all()
    if is_unset or np.array_equal(groups, in_order):
        return Groups(size, symmetric, None)
    if not np.array_equal(np.sort(groups), in_order):
        raise CheckpointError(f"{index.name} is damaged: it does not put the inputs into groups of {size}")
    return Groups(size, symmetric, index)
