"""Runs each op beside its reference on random inputs. `doctor` uses the defaults, the tests many sizes.

The references always run on the CPU, where no setting such as TF32 coarsens them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_vl.core import quantization
from fastdeploy_vl.core.arrays import to_array, to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from fastdeploy_vl.ops import attention, dense, low_rank, moe, native, rope, sampling
from fastdeploy_vl.ops.dense import Activation
from fastdeploy_vl.ops.head import columns
from fastdeploy_vl.ops.matrix import Matrix, MatrixLayout
from fastdeploy_vl.ops.moe import Routing
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step
from fastdeploy_vl.ops.window_attention import window_attention, window_attention_reference

TOLERANCE = 2e-5
INT16_TOLERANCE = 2e-3
QUANTIZED_TOLERANCE = 1e-4  # The CPU kernels round those products' inputs to 16-bit integers.
# With 16-bit activations, attention weights and the experts' inner values are rounded too.
_TOLERANCES = {FLOAT32: TOLERANCE, BFLOAT16: 6e-3, FLOAT16: 8e-4}
# One ULP, the gap between neighbouring values of the type, is at most this share of a value.
_RELATIVE_ULP = {BFLOAT16: 2**-7, FLOAT16: 2**-10}

Lengths = Sequence[tuple[int, int]]  # per slot: cached tokens, new tokens
# These slots have prefills, decodes and an idle one.
_MIXED_LENGTHS: Lengths = ((0, 17), (300, 1), (5, 0), (70, 97), (63, 1))
# This is DeepSeek's routing method `noaux_tc`: sigmoid scores, and experts from the best groups only.
_NOAUX_TC_ROUTING = Routing(top_k=6, groups=4, top_groups=2, sigmoid=True, normalize=True, scale=2.0)


def deviation(result: Tensor, expected: Tensor) -> float:
    """Returns the largest difference, relative to the largest value. It is infinite if NaN or ids differ.

    A 16-bit value may be off by one ULP, which a tiny difference before rounding can cause.
    """
    found = to_array(result)
    wanted = to_array(expected)
    if wanted.dtype.kind == "i":
        return 0.0 if np.array_equal(found, wanted) else math.inf
    ulp = _RELATIVE_ULP.get(wanted.dtype, 0.0)
    found = found.astype(np.float64)
    wanted = wanted.astype(np.float64)
    if found.shape != wanted.shape or (np.isnan(found) != np.isnan(wanted)).any():
        return math.inf
    excess = np.nan_to_num(np.abs(found - wanted) - ulp * np.abs(wanted))
    max_excess = max(float(excess.max()), 0.0)
    max_value = float(np.nanmax(np.abs(wanted)))
    return max_excess / (max_value or 1.0)


def _max_deviation(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max(map(deviation, results, expected))


def _on_host(*arguments: Any) -> list[Any]:
    """Returns the arguments, with their tensors copied to the CPU."""

    def moved(value: Any) -> Any:
        if isinstance(value, Step):
            return Step(*map(moved, value))
        return to_tensor(to_array(value)) if isinstance(value, Tensor) else value

    return list(map(moved, arguments))


def _compared(op: native.Op[...], *arguments: object) -> float:
    """Runs an op and its reference on these arguments, and returns the deviation."""
    expected = op.reference(*_on_host(*arguments))  # It runs first, as a kernel may overwrite an input.
    return deviation(op(*arguments), expected)


def _column_count(layout: MatrixLayout) -> int:
    return 2 * layout.out_features if layout.gated else layout.out_features


class SelfCheck:
    """Each public method returns the `deviation` of one op from its reference."""

    def __init__(self, seed: int = 0, device: str = "cpu", dtype: DType = FLOAT32) -> None:
        """`dtype` is that of the activations. A 16-bit one is also the default for caches and weights."""
        self._random = np.random.default_rng(seed)
        self._device = device
        self._stored = FLOAT16 if dtype == FLOAT32 else dtype
        self.dtype = dtype
        self.tolerance = _TOLERANCES[dtype]

    def all_ops(self) -> dict[str, Callable[[], float]]:
        """Returns the checks of the ops that have a kernel on the CPU, by name."""
        # Every other method is a check. `shared_key_attention` is left out, as only GPUs have its kernel.
        left_out = ("_", "all_", "tolerance", "shared_")
        names = [name for name in vars(SelfCheck) if not name.startswith(left_out)]
        return {name: getattr(self, name) for name in names}

    def tolerance_of(self, name: str) -> float:
        looser = {"quantized": QUANTIZED_TOLERANCE, "int16": INT16_TOLERANCE}
        first_word, _, _ = name.partition("_")
        return max(self.tolerance, looser.get(first_word, 0))

    def embed(self, rows: int = 17, width: int = 104, dtype: DType | None = None) -> float:
        table = self._put(self._noise(50, width).astype(dtype or self._stored))
        ids = self._put(self._random.integers(50, size=rows, dtype=np.int32))
        return deviation(dense.embed(ids, table), dense.embed_reference(*_on_host(ids, table)))

    def linear(
        self,
        rows: int = 97,
        layout: MatrixLayout | None = None,
        activation: Activation = Activation.GELU_TANH,
        *,
        extras: bool = True,
        float_out: bool = False,
        parts: Sequence[int] = (),
    ) -> float:
        """`extras` adds a bias and a residual.

        `parts` adds LoRA adapters. It lists the column at which each of the matrix's fused layers begins.
        """
        layout = layout or MatrixLayout(301, 97, BFLOAT16, gated=True)
        packed, plain = self._matrices(layout, parts)
        on_device, on_host = self._selections(rows) if parts else (None, None)
        x = self._tensor(rows, layout.groups * layout.in_features)
        bias = self._floats(_column_count(layout)) if extras else None
        residual = self._tensor(rows, layout.groups * layout.out_features) if extras else None
        with low_rank.selecting(on_device):
            result = dense.linear(x, packed, bias, activation, residual, float_out=float_out)
        x, bias, residual = _on_host(x, bias, residual)
        wide = None if residual is None else residual.astype("float32")
        with low_rank.selecting(on_host):
            expected = dense.linear_reference(x.astype("float32"), plain, bias, activation, wide)
        return deviation(result, expected if float_out else expected.astype(x.dtype))

    def adapted_linear(
        self, rows: int = 29, layout: MatrixLayout | None = None, parts: Sequence[int] = (0, 40, 56)
    ) -> float:
        layout = layout or MatrixLayout(304, 97, self._stored, groups=2)
        if layout.gated:
            parts = (0, layout.out_features)
        return self.linear(rows, layout, parts=parts)

    def adapted_experts(self, tokens: int = 29, bits: int | None = None) -> float:
        return self.moe_experts(tokens, 3, 2, bits=bits, adapted=True)

    def int16_products(self) -> float:
        """Returns the worst deviation among the ops that can use the int16 GEMM."""
        ops = (
            self.linear,
            self.quantized_linear,
            self.varlen_attention,
            self.prefix_attention,
            self.window_attention,
            self.paged_attention,
            self.mla_attention,
        )
        with native.int16_gemm():
            return max(op() for op in ops)

    def head(self) -> float:
        """Looks up columns of a head, as a tied embedding table does."""
        packed, plain = self._matrices(MatrixLayout(104, 3001, BFLOAT16, compact=True))
        ids = self._put(np.array([3000, 0, 33], np.int32))
        return deviation(columns(ids, packed), plain.group(0, paddle.float32).T[ids])

    def compact_linear(self) -> float:
        """Checks compact panels, the CPU's lossless 12-bit layout of bfloat16 weights.

        The GEMM chooses its code path by the number of rows, so this returns the worst of several numbers.
        """
        layout = MatrixLayout(524, 97, BFLOAT16, gated=True, compact=True)
        return max(self.linear(rows, layout) for rows in (1, 8, 13, 97))

    def quantized_linear(
        self,
        rows: int = 97,
        layout: MatrixLayout | None = None,
        activation: Activation = Activation.SILU,
        *,
        extras: bool = True,
    ) -> float:
        """Checks one layout, or by default both the 4-bit and the 8-bit scheme."""
        if layout:
            return self.linear(rows, layout, activation, extras=extras)
        layouts = [MatrixLayout(304, 104, quantization.WORD, gated=True, bits=bits) for bits in (4, 8)]
        return max(self.linear(rows, layout, activation, extras=extras) for layout in layouts)

    def add_norm(
        self, rows: int = 17, width: int = 104, *, centred: bool = True, added: bool = True
    ) -> float:
        """`centred` selects LayerNorm instead of RMSNorm, and `added` adds a residual."""
        x = self._put((self._noise(rows, width) + 1).astype(self.dtype))
        residual = self._tensor(rows, width) if added else None
        weight = self._floats(width)
        bias = self._floats(width) if centred else None
        arguments = x, residual, weight, bias, 1e-2
        results = dense.add_norm(*arguments)
        return _max_deviation(results, dense.add_norm_reference(*_on_host(*arguments)))

    def varlen_attention(
        self, lengths: Sequence[int] = (1, 17, 197), heads: int = 2, head_dim: int = 72
    ) -> float:
        starts = self._starts(lengths)
        qkv = self._tensor(sum(lengths), 3 * heads * head_dim)
        return _compared(attention.varlen_attention, qkv, starts, heads, 2 / math.sqrt(head_dim))

    def prefix_attention(
        self, lengths: Sequence[int] = (1, 17, 197), prefix: int = 70, heads: int = 2, head_dim: int = 64
    ) -> float:
        starts = self._starts(lengths)
        qkv = self._tensor(sum(lengths), 3 * heads * head_dim)
        return _compared(attention.prefix_attention, qkv, starts, heads, 2 / math.sqrt(head_dim), prefix)

    def window_attention(self, windows: int = 2, side: int = 14, heads: int = 2, head_dim: int = 64) -> float:
        qkv = self._tensor(windows * side**2, 3 * heads * head_dim)
        # A table is scaled so that its biases spread like the scores.
        tables = [self._noise(2 * side - 1, head_dim) / math.sqrt(head_dim) for _ in range(2)]
        row_table, column_table = (self._put(table.astype(self.dtype)) for table in tables)
        arguments = qkv, row_table, column_table, heads
        return deviation(window_attention(*arguments), window_attention_reference(*_on_host(*arguments)))

    def shared_key_attention(
        self,
        lengths: Lengths = ((0, 17), (5, 0), (70, 131)),
        sizes: tuple[int, int, int] = (128, 64, 128),
        *,
        causal: bool = True,
        heads: int = 2,
    ) -> float:
        """`sizes` are those of a key's own part, its shared part, and a value."""
        own_dim, shared_dim, value_dim = sizes
        cached, new = np.array(lengths).T
        key_counts = cached + new
        query_starts = self._starts(new)
        key_starts = self._starts(key_counts)
        query = self._tensor(new.sum(), heads * (own_dim + shared_dim))
        keys_values = self._tensor(key_counts.sum(), heads * (own_dim + value_dim))
        shared_keys = self._tensor(key_counts.sum(), 16 + shared_dim)
        scale = 2 / math.sqrt(own_dim + shared_dim)
        tensors = query, keys_values, shared_keys, query_starts, key_starts
        return _compared(attention.shared_key_attention, *tensors, heads, value_dim, scale, causal)

    def rotate_qk(self, tokens: int = 17, heads: int = 2, head_dim: int = 72) -> float:
        qkv = self._tensor(tokens, 3 * heads * head_dim)
        return _compared(rope.rotate_qk, qkv, self._cos_sin(tokens, head_dim))

    def rope_cache(
        self,
        lengths: Lengths = _MIXED_LENGTHS,
        heads: int = 6,
        kv_heads: int = 2,
        head_dim: int = 64,
        dtype: DType | None = None,
    ) -> float:
        step, tokens = self._step(lengths)
        qkv = self._tensor(tokens, (heads + 2 * kv_heads) * head_dim)
        cos_sin = self._cos_sin(tokens, head_dim)
        cache = self._cache(step, kv_heads, head_dim, dtype, filled=False)
        keys = self._put(cache.copy())
        values = self._put(cache)

        host_qkv, host_cos_sin, host_keys, host_values, host_step = _on_host(qkv, cos_sin, keys, values, step)
        expected = rope.rope_cache.reference(host_qkv, host_cos_sin, host_keys, host_values, host_step)
        query = rope.rope_cache(qkv, cos_sin, keys, values, step)
        return _max_deviation([query, keys, values], [expected, host_keys, host_values])

    def paged_attention(
        self,
        lengths: Lengths = _MIXED_LENGTHS,
        heads: int = 6,
        kv_heads: int = 2,
        head_dim: int = 64,
        dtype: DType | None = None,
    ) -> float:
        step, tokens = self._step(lengths)
        keys = self._put(self._cache(step, kv_heads, head_dim, dtype, filled=True))
        values = self._put(self._cache(step, kv_heads, head_dim, dtype, filled=True))
        query = self._tensor(tokens, heads * head_dim)
        return _compared(attention.paged_attention, query, keys, values, step, 2 / math.sqrt(head_dim))

    def mla_rope_cache(
        self,
        lengths: Lengths = _MIXED_LENGTHS,
        heads: int = 16,
        rank: int = 512,
        rope_dim: int = 64,
        dtype: DType | None = None,
        *,
        absorbing: bool = True,
    ) -> float:
        step, tokens = self._step(lengths)
        projected = self._tensor(tokens, heads * (40 + rope_dim))
        absorbed = self._tensor(tokens, heads * rank)
        latent = self._tensor(tokens, rank + rope_dim)
        weight = self._floats(rank)
        cos_sin = self._cos_sin(tokens, rope_dim)
        cache = self._put(self._cache(step, 1, rank + rope_dim, dtype, filled=False))
        inputs = projected, absorbed if absorbing else None, latent, weight, cos_sin
        arguments = *inputs, cache, step, heads, 1e-2

        host_arguments = _on_host(*arguments)
        host_cache = host_arguments[len(inputs)]
        expected = rope.mla_rope_cache.reference(*host_arguments)
        query = rope.mla_rope_cache(*arguments)
        return _max_deviation([query, cache], [expected, host_cache])

    def mla_attention(
        self,
        lengths: Lengths = _MIXED_LENGTHS,
        heads: int = 16,
        rank: int = 512,
        rope_dim: int = 64,
        dtype: DType | None = None,
    ) -> float:
        step, tokens = self._step(lengths)
        cache = self._put(self._cache(step, 1, rank + rope_dim, dtype, filled=True))
        query = self._tensor(tokens, heads * (rank + rope_dim))
        return _compared(attention.mla_attention, query, cache, step, rank, 2 / math.sqrt(rank))

    def moe_route(
        self,
        tokens: int = 17,
        experts: int = 72,
        routing: Routing = _NOAUX_TC_ROUTING,
        *,
        biased: bool = True,
    ) -> float:
        logits = self._floats(tokens, experts)
        bias = self._floats(experts) if biased else None
        results = moe.route(logits, bias, routing)
        return _max_deviation(results, moe.route_reference(*_on_host(logits, bias, routing)))

    def moe_experts(
        self,
        tokens: int = 97,
        experts: int = 9,
        top_k: int = 3,
        hidden: int = 80,
        inner: int = 48,
        dtype: DType | None = None,
        bits: int | None = None,
        adapted: bool = False,
    ) -> float:
        if bits:
            dtype = quantization.WORD
        elif dtype is None:
            dtype = self._stored
        gate_up_layout = MatrixLayout(hidden, inner, dtype, experts, gated=True, bits=bits)
        down_layout = MatrixLayout(inner, hidden, dtype, experts, bits=bits)
        gate_up, host_gate_up = self._matrices(gate_up_layout, (0, inner) if adapted else ())
        down, host_down = self._matrices(down_layout, (0,) if adapted else ())
        on_device, on_host = self._selections(tokens) if adapted else (None, None)

        uneven_logits = self._noise(tokens, experts) + 2 * self._noise(experts)
        routed = moe.route_reference(to_tensor(uneven_logits), None, Routing(top_k))
        ids, weights = (self._put(to_array(tensor)) for tensor in routed)
        x = self._tensor(tokens, hidden)
        shared = self._tensor(tokens, hidden) if tokens % 2 else None

        with low_rank.selecting(on_device):
            result = moe.experts(x, ids, weights, gate_up, down, shared)
        x, ids, weights, shared = _on_host(x, ids, weights, shared)
        with low_rank.selecting(on_host):
            wide = x.astype("float32")
            expected = moe.experts_reference(wide, ids, weights, host_gate_up, host_down, shared)
        return deviation(result, expected.astype(x.dtype))

    def quantized_experts(self, *sizes: int, bits: int | None = None) -> float:
        """Takes the sizes of `moe_experts`. By default it checks both the 4-bit and the 8-bit scheme."""
        schemes = [bits] if bits else [4, 8]
        return max(self.moe_experts(*sizes, bits=scheme) for scheme in schemes)  # type: ignore[arg-type, misc]

    def sample(self, rows: int = 24, vocabulary: int = 1001, top: int = 5) -> float:
        settings = np.zeros(rows, sampling.ROW)
        for row in range(rows):
            settings[row] = self._row_settings(row, vocabulary, top)
        adjustments = np.zeros(vocabulary, sampling.ADJUSTMENT)
        adjustments["token"] = self._random.permutation(vocabulary)
        adjustments["penalty"] = 1.5
        adjustments["bias"] = 4 * self._noise(vocabulary)
        masks = self._random.integers(2**32, size=(rows, math.ceil(vocabulary / 32)), dtype=np.uint32)
        masks |= 1  # Every row allows some token.

        arguments = (
            self._put(2 * self._noise(rows, vocabulary)),
            self._put(sampling.as_words(settings)),
            self._put(sampling.as_words(adjustments)),
            self._put(masks.view(np.int32)),
            top,
        )
        results = sampling.sample(*arguments)
        return _max_deviation(results, sampling.sample_reference(*_on_host(*arguments)))

    def _row_settings(self, row: int, vocabulary: int, top: int) -> sampling.RowSettings:
        def one_of(*choices: Any) -> Any:
            return choices[self._random.integers(len(choices))]

        key = int(self._random.integers(2**63))
        adjustment_count = int(self._random.integers(vocabulary))
        return sampling.RowSettings(
            temperature=one_of(0, 0.5, 1, 4),
            top_p=one_of(1, 0.9, 0.2),
            min_p=one_of(0, 0.1),
            top_k=one_of(0, 3, 50),
            key=key,
            forced=0 if row % 7 == 0 else -1,
            top=top,
            masked=row % 2 == 1,
            end_adjustment=0 if row % 3 == 0 else adjustment_count,
        )

    def _starts(self, lengths: Sequence[int]) -> Tensor:
        """Returns the `cu_seqlens` of sequences of these lengths."""
        return self._put(np.cumsum([0, *lengths], dtype=np.int32))

    def _noise(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, dtype=FLOAT32)

    def _put(self, array: Array) -> Tensor:
        return to_tensor(array, self._device)

    def _floats(self, *shape: int) -> Tensor:
        """Returns random values in float32."""
        return self._put(self._noise(*shape))

    def _tensor(self, *shape: int) -> Tensor:
        """Returns random values in the type of the activations."""
        return self._put(self._noise(*shape).astype(self.dtype))

    def _cos_sin(self, tokens: int, width: int) -> Tensor:
        angles = 3 * self._noise(tokens, width // 2)
        return self._put(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))

    def _matrices(self, layout: MatrixLayout, parts: Sequence[int] = ()) -> tuple[Matrix, Matrix]:
        """Returns the same random weights twice: as the kernel takes them, and as [in, out] on the host."""
        plain = replace(layout, compact=False)
        values = self._noise(layout.groups, layout.in_features, plain.shape[2])
        values = values / math.sqrt(layout.in_features)
        if layout.bits:
            values = np.stack([quantization.quantize(matrix.T, layout.bits) for matrix in values])
        values = values.astype(layout.dtype)
        kernels = native.library()
        panels = plain
        if kernels and self.dtype == FLOAT32:
            panels = replace(layout, panel_width=kernels.panel_width)
        storage = np.zeros(panels.shape, layout.dtype)
        for group in range(layout.groups):
            for column in range(0, values.shape[2], layout.out_features):
                panels.write(storage, values[group, :, column : column + layout.out_features], group, column)
        panels.finish(storage)
        on_device, on_host = self._factors(layout, parts) if parts else (None, None)
        return Matrix(self._put(storage), panels, on_device), Matrix(to_tensor(values), plain, on_host)

    def _factors(self, layout: MatrixLayout, parts: Sequence[int]) -> list[low_rank.Factors]:
        """Returns the same LoRA factors on the device and on the host.

        There are three adapters: one of rank 3, one without any update, and one of rank 20.
        """
        edges = [*parts, _column_count(layout)]
        inputs = layout.in_features
        updates = []
        for adapter, rank in ((0, 3), (2, 20)):
            for group in range(layout.groups):
                for start, end in itertools.pairwise(edges):
                    down = self._noise(rank, inputs) / math.sqrt(inputs * rank)
                    up = self._noise(rank, end - start)
                    updates.append(low_rank.Update(adapter, group, start, down, up))
        shape = 3, layout.groups, inputs
        return [
            low_rank.Factors.of(updates, shape, edges, self._stored, device)
            for device in (self._device, "cpu")
        ]

    def _selections(self, rows: int) -> list[low_rank.Selection]:
        """Returns the same choice of an adapter for each row, on the device and on the host.

        The first half of the rows share one adapter, and the others have any.
        """
        adapters = self._random.integers(-1, 3, rows, dtype=np.int32)
        adapters[: rows // 2 + 1] = 2
        return [low_rank.Selection(to_tensor(adapters, device), range(3)) for device in (self._device, "cpu")]

    def _step(self, lengths: Lengths) -> tuple[Step, int]:
        """Returns a step over shuffled blocks, and its number of rows, the last two being padding."""
        cached, new = np.array(lengths).T
        width = math.ceil((cached + new).max() / BLOCK_SIZE)
        tables = self._random.permutation(len(lengths) * width).reshape(-1, width)
        is_unused = np.arange(width) * BLOCK_SIZE >= (cached + new)[:, None]
        tables[is_unused] = -1
        is_decoding = (new == 1) & (cached > 0)
        prefilling = np.where(is_decoding, 0, new)
        arrays = np.cumsum([0, *new]), new, prefilling, cached, tables
        step = Step(*(self._put(array.astype(np.int32)) for array in arrays))
        return step, int(new.sum()) + 2

    def _cache(self, step: Step, kv_heads: int, width: int, dtype: DType | None, *, filled: bool) -> Array:
        """Returns a KV cache that is NaN, except for the cached tokens and, if `filled`, the new ones."""
        block_count = math.prod(step.block_tables.shape)
        cache = np.full((block_count, kv_heads, BLOCK_SIZE, width), np.nan, dtype or self._stored)
        for _, cached, blocks, offsets in step.sequences():
            count = len(blocks) if filled else cached
            cache[blocks[:count], :, offsets[:count]] = self._noise(count, kv_heads, width)
        return cache
