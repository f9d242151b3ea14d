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
QUANTIZED_TOLERANCE = 1e-4  # the CPU kernels round those products' inputs to 16-bit integers
# With 16-bit activations, attention weights and the experts' inner values are rounded too.
_TOLERANCES = {FLOAT32: TOLERANCE, BFLOAT16: 6e-3, FLOAT16: 8e-4}

Lengths = Sequence[tuple[int, int]]  # per slot: cached tokens, new tokens
_MIXED: Lengths = ((0, 17), (300, 1), (5, 0), (70, 97), (63, 1))
_NOAUX = Routing(top_k=6, groups=4, top_groups=2, sigmoid=True, normalize=True, scale=2.0)


def deviation(result: Tensor, expected: Tensor) -> float:
    """The largest difference relative to the largest value; infinite if NaN or integers differ.

    A 16-bit value may be off by one step, which a tiny difference before rounding can cause.
    """
    found, wanted = to_array(result), to_array(expected)
    if wanted.dtype.kind == "i":
        return 0.0 if np.array_equal(found, wanted) else math.inf
    step = {BFLOAT16: 2**-7, FLOAT16: 2**-10}.get(wanted.dtype, 0.0)
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    if found.shape != wanted.shape or (np.isnan(found) != np.isnan(wanted)).any():
        return math.inf
    excess = np.nan_to_num(np.abs(found - wanted) - step * np.abs(wanted))
    return max(float(excess.max()), 0.0) / (float(np.nanmax(np.abs(wanted))) or 1.0)


def _on_host(*arguments: Any) -> list[Any]:
    def moved(value: Any) -> Any:
        if isinstance(value, Step):
            return Step(*map(moved, value))
        return to_tensor(to_array(value)) if isinstance(value, Tensor) else value

    return list(map(moved, arguments))


def _compared(op: native.Op[...], *arguments: object) -> float:
    expected = op.reference(*_on_host(*arguments))  # first, since a kernel may overwrite an input
    return deviation(op(*arguments), expected)


class SelfCheck:
    """Each public method returns the `deviation` of one op from its reference."""

    def __init__(self, seed: int = 0, device: str = "cpu", dtype: DType = FLOAT32) -> None:
        """`dtype` is that of the activations. A 16-bit one is also the default for caches and weights."""
        self._random, self._device = np.random.default_rng(seed), device
        self._stored = FLOAT16 if dtype == FLOAT32 else dtype
        self.dtype, self.tolerance = dtype, _TOLERANCES[dtype]

    def all_ops(self) -> dict[str, Callable[[], float]]:
        """Those that have a kernel on the CPU."""
        names = [
            name for name in vars(SelfCheck) if not name.startswith(("_", "all_", "tolerance", "shared_"))
        ]
        return {name: getattr(self, name) for name in names}

    def tolerance_of(self, name: str) -> float:
        looser = {"quantized": QUANTIZED_TOLERANCE, "int16": INT16_TOLERANCE}
        return max(self.tolerance, looser.get(name.partition("_")[0], 0))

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
        """`extras` adds a bias and a residual. `parts` are where adapters' updates begin."""
        layout = layout or MatrixLayout(301, 97, BFLOAT16, gated=True)
        packed, plain = self._matrices(layout, parts)
        on_device, on_host = self._selections(rows) if parts else (None, None)
        x = self._tensor(rows, layout.groups * layout.in_features)
        bias = self._floats(layout.out_features * (1 + layout.gated)) if extras else None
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
        return self.linear(rows, layout, parts=(0, layout.out_features) if layout.gated else parts)

    def adapted_experts(self, tokens: int = 29, bits: int | None = None) -> float:
        return self.moe_experts(tokens, 3, 2, bits=bits, adapted=True)

    def int16_products(self) -> float:
        """The worst of the ops that have an int16 form."""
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
        """The worst of a stream, two tiles and a cached block."""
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
        """Without a layout, the worse of both schemes."""
        both = [MatrixLayout(304, 104, quantization.WORD, gated=True, bits=bits) for bits in (4, 8)]
        return max(
            self.linear(rows, one, activation, extras=extras) for one in ([layout] if layout else both)
        )

    def add_norm(
        self, rows: int = 17, width: int = 104, *, centred: bool = True, added: bool = True
    ) -> float:
        x = self._put((self._noise(rows, width) + 1).astype(self.dtype))
        residual = self._tensor(rows, width) if added else None
        arguments = x, residual, self._floats(width), self._floats(width) if centred else None, 1e-2
        return max(
            map(deviation, dense.add_norm(*arguments), dense.add_norm_reference(*_on_host(*arguments)))
        )

    def varlen_attention(
        self, lengths: Sequence[int] = (1, 17, 197), heads: int = 2, head_dim: int = 72
    ) -> float:
        starts = self._put(np.cumsum([0, *lengths], dtype=np.int32))
        arguments = self._tensor(sum(lengths), 3 * heads * head_dim), starts, heads, 2 / math.sqrt(head_dim)
        return _compared(attention.varlen_attention, *arguments)

    def prefix_attention(
        self, lengths: Sequence[int] = (1, 17, 197), prefix: int = 70, heads: int = 2, head_dim: int = 64
    ) -> float:
        starts = self._put(np.cumsum([0, *lengths], dtype=np.int32))
        qkv = self._tensor(sum(lengths), 3 * heads * head_dim)
        return _compared(attention.prefix_attention, qkv, starts, heads, 2 / math.sqrt(head_dim), prefix)

    def window_attention(self, windows: int = 2, side: int = 14, heads: int = 2, head_dim: int = 64) -> float:
        qkv = self._tensor(windows * side**2, 3 * heads * head_dim)
        # A table is scaled so that its biases spread like the scores.
        tables = [self._noise(2 * side - 1, head_dim) / math.sqrt(head_dim) for _ in range(2)]
        arguments = qkv, *(self._put(table.astype(self.dtype)) for table in tables), heads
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
        (own, shared, value), (cached, new) = sizes, np.array(lengths).T
        starts = [self._put(np.cumsum([0, *counts], dtype=np.int32)) for counts in (new, cached + new)]
        query, keys = self._tensor(new.sum(), heads * (own + shared)), (cached + new).sum()
        rows = self._tensor(keys, heads * (own + value)), self._tensor(keys, 16 + shared)
        scale = 2 / math.sqrt(own + shared)
        return _compared(attention.shared_key_attention, query, *rows, *starts, heads, value, scale, causal)

    def rotate_qk(self, tokens: int = 17, heads: int = 2, head_dim: int = 72) -> float:
        return _compared(
            rope.rotate_qk, self._tensor(tokens, 3 * heads * head_dim), self._cos_sin(tokens, head_dim)
        )

    def rope_cache(
        self,
        lengths: Lengths = _MIXED,
        heads: int = 6,
        kv_heads: int = 2,
        head_dim: int = 64,
        dtype: DType | None = None,
    ) -> float:
        step, tokens = self._step(lengths)
        qkv = self._tensor(tokens, (heads + 2 * kv_heads) * head_dim)
        cos_sin = self._cos_sin(tokens, head_dim)
        cache = self._cache(step, kv_heads, head_dim, dtype, filled=False)
        arguments = qkv, cos_sin, self._put(cache.copy()), self._put(cache), step
        theirs = _on_host(*arguments)
        expected = rope.rope_cache.reference(*theirs), *theirs[2:4]
        return max(map(deviation, (rope.rope_cache(*arguments), *arguments[2:4]), expected))

    def paged_attention(
        self,
        lengths: Lengths = _MIXED,
        heads: int = 6,
        kv_heads: int = 2,
        head_dim: int = 64,
        dtype: DType | None = None,
    ) -> float:
        step, tokens = self._step(lengths)
        keys, values = (
            self._put(self._cache(step, kv_heads, head_dim, dtype, filled=True)) for _ in range(2)
        )
        arguments = self._tensor(tokens, heads * head_dim), keys, values, step, 2 / math.sqrt(head_dim)
        return _compared(attention.paged_attention, *arguments)

    def mla_rope_cache(
        self,
        lengths: Lengths = _MIXED,
        heads: int = 16,
        rank: int = 512,
        rope_dim: int = 64,
        dtype: DType | None = None,
        *,
        absorbing: bool = True,
    ) -> float:
        step, tokens = self._step(lengths)
        widths = heads * (40 + rope_dim), heads * rank, rank + rope_dim
        projected, absorbed, latent = (self._tensor(tokens, width) for width in widths)
        weight, cos_sin = self._floats(rank), self._cos_sin(tokens, rope_dim)
        cache = self._put(self._cache(step, 1, rank + rope_dim, dtype, filled=False))
        arguments = (
            projected,
            absorbed if absorbing else None,
            latent,
            weight,
            cos_sin,
            cache,
            step,
            heads,
            1e-2,
        )
        theirs = _on_host(*arguments)
        expected = rope.mla_rope_cache.reference(*theirs), theirs[5]
        return max(map(deviation, (rope.mla_rope_cache(*arguments), cache), expected))

    def mla_attention(
        self,
        lengths: Lengths = _MIXED,
        heads: int = 16,
        rank: int = 512,
        rope_dim: int = 64,
        dtype: DType | None = None,
    ) -> float:
        step, tokens = self._step(lengths)
        cache = self._put(self._cache(step, 1, rank + rope_dim, dtype, filled=True))
        arguments = self._tensor(tokens, heads * (rank + rope_dim)), cache, step, rank, 2 / math.sqrt(rank)
        return _compared(attention.mla_attention, *arguments)

    def moe_route(
        self, tokens: int = 17, experts: int = 72, routing: Routing = _NOAUX, *, biased: bool = True
    ) -> float:
        arguments = self._floats(tokens, experts), self._floats(experts) if biased else None, routing
        return max(map(deviation, moe.route(*arguments), moe.route_reference(*_on_host(*arguments))))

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
        dtype = quantization.WORD if bits else dtype or self._stored
        gate_up = self._matrices(
            MatrixLayout(hidden, inner, dtype, experts, gated=True, bits=bits), (0, inner) * adapted
        )
        down = self._matrices(MatrixLayout(inner, hidden, dtype, experts, bits=bits), (0,) * adapted)
        on_device, on_host = self._selections(tokens) if adapted else (None, None)
        uneven = self._noise(tokens, experts) + 2 * self._noise(experts)
        ids, weights = (
            self._put(to_array(part)) for part in moe.route_reference(to_tensor(uneven), None, Routing(top_k))
        )
        x, shared = self._tensor(tokens, hidden), self._tensor(tokens, hidden) if tokens % 2 else None
        with low_rank.selecting(on_device):
            result = moe.experts(x, ids, weights, gate_up[0], down[0], shared)
        x, ids, weights, shared = _on_host(x, ids, weights, shared)
        with low_rank.selecting(on_host):
            expected = moe.experts_reference(x.astype("float32"), ids, weights, gate_up[1], down[1], shared)
        return deviation(result, expected.astype(x.dtype))

    def quantized_experts(self, *sizes: int, bits: int | None = None) -> float:
        """With the sizes of `moe_experts`. Without `bits`, the worse of both schemes."""
        return max(self.moe_experts(*sizes, bits=one) for one in ([bits] if bits else [4, 8]))  # type: ignore[arg-type, misc]

    def sample(self, rows: int = 24, vocabulary: int = 1001, top: int = 5) -> float:
        random, settings = self._random, np.zeros(rows, sampling.ROW)
        for row in range(rows):
            options = (0, 0.5, 1, 4), (1, 0.9, 0.2), (0, 0.1), (0, 3, 50), [random.integers(2**63)]
            others = -(row % 7 > 0), top, row % 2, 0, random.integers(vocabulary) * (row % 3 > 0)
            settings[row] = (*(each[random.integers(len(each))] for each in options), *others)
        adjustments = np.zeros(vocabulary, sampling.ADJUSTMENT)
        adjustments["token"], adjustments["penalty"] = random.permutation(vocabulary), 1.5
        adjustments["bias"] = 4 * self._noise(vocabulary)
        masks = random.integers(2**32, size=(rows, math.ceil(vocabulary / 32)), dtype=np.uint32) | 1
        words = map(self._put, (*map(sampling.as_words, (settings, adjustments)), masks.view(np.int32)))
        arguments = self._put(2 * self._noise(rows, vocabulary)), *words, top
        return max(
            map(deviation, sampling.sample(*arguments), sampling.sample_reference(*_on_host(*arguments)))
        )

    def _noise(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, dtype=FLOAT32)

    def _put(self, array: Array) -> Tensor:
        return to_tensor(array, self._device)

    def _floats(self, *shape: int) -> Tensor:
        return self._put(self._noise(*shape))

    def _tensor(self, *shape: int) -> Tensor:
        return self._put(self._noise(*shape).astype(self.dtype))

    def _cos_sin(self, tokens: int, width: int) -> Tensor:
        angles = 3 * self._noise(tokens, width // 2)
        return self._put(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))

    def _matrices(self, layout: MatrixLayout, parts: Sequence[int] = ()) -> tuple[Matrix, Matrix]:
        """The same random weights as the kernel takes them, and as [in, out] on the host."""
        plain = replace(layout, compact=False)
        values = self._noise(layout.groups, layout.in_features, plain.shape[2]) / math.sqrt(
            layout.in_features
        )
        if layout.bits:
            values = np.stack([quantization.quantize(matrix.T, layout.bits) for matrix in values])
        values = values.astype(layout.dtype)
        kernels = native.library()
        panels = (
            replace(layout, panel_width=kernels.panel_width) if kernels and self.dtype == FLOAT32 else plain
        )
        storage = np.zeros(panels.shape, layout.dtype)
        for group in range(layout.groups):
            for column in range(0, values.shape[2], layout.out_features):
                panels.write(storage, values[group, :, column : column + layout.out_features], group, column)
        panels.finish(storage)
        on_device, on_host = self._factors(layout, parts) if parts else (None, None)
        return Matrix(self._put(storage), panels, on_device), Matrix(to_tensor(values), plain, on_host)

    def _factors(self, layout: MatrixLayout, parts: Sequence[int]) -> list[low_rank.Factors]:
        """On the device and on the host, for three adapters: of rank 3, without any, and of rank 20."""
        edges, inputs = [*parts, layout.out_features * (1 + layout.gated)], layout.in_features
        updates = [
            low_rank.Update(
                adapter,
                group,
                start,
                self._noise(rank, inputs) / math.sqrt(inputs * rank),
                self._noise(rank, end - start),
            )
            for adapter, rank in ((0, 3), (2, 20))
            for group in range(layout.groups)
            for start, end in itertools.pairwise(edges)
        ]
        shape = 3, layout.groups, inputs
        return [
            low_rank.Factors.of(updates, shape, edges, self._stored, device)
            for device in (self._device, "cpu")
        ]

    def _selections(self, rows: int) -> list[low_rank.Selection]:
        """On the device and on the host. The first half of the rows have one adapter, and the others any."""
        adapters = self._random.integers(-1, 3, rows, dtype=np.int32)
        adapters[: rows // 2 + 1] = 2
        return [low_rank.Selection(to_tensor(adapters, device), range(3)) for device in (self._device, "cpu")]

    def _step(self, lengths: Lengths) -> tuple[Step, int]:
        """A step over shuffled blocks, and its number of rows, the last two being padding."""
        cached, new = np.array(lengths).T
        width = math.ceil((cached + new).max() / BLOCK_SIZE)
        tables = self._random.permutation(len(lengths) * width).reshape(-1, width)
        tables[np.arange(width) * BLOCK_SIZE >= (cached + new)[:, None]] = -1
        arrays = np.cumsum([0, *new]), new, np.where((new == 1) & (cached > 0), 0, new), cached, tables
        return Step(*(self._put(array.astype(np.int32)) for array in arrays)), int(new.sum()) + 2

    def _cache(self, step: Step, kv_heads: int, width: int, dtype: DType | None, *, filled: bool) -> Array:
        """NaN but for the cached tokens and, if `filled`, the new ones."""
        cache = np.full(
            (math.prod(step.block_tables.shape), kv_heads, BLOCK_SIZE, width), np.nan, dtype or self._stored
        )
        for _, cached, blocks, offsets in step.sequences():
            count = len(blocks) if filled else cached
            cache[blocks[:count], :, offsets[:count]] = self._noise(count, kv_heads, width)
        return cache
