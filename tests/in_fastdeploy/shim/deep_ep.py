"""A stand-in for Paddle's DeepEP, with the limits in its kernels/launch.cuh. Ranks exchange whole arrays."""

import types

import numpy as np
import paddle

from tests.in_fastdeploy.shim.arrays import on_arrays
from tests.in_fastdeploy.shim.gpu import GPU, require
from tests.in_fastdeploy.shim.graphs import forbid

HIDDEN_SIZES = [1536, 2048, 4096, 5120, 6144, 7168, 8192]  # of the low-latency kernels

_DONE = types.SimpleNamespace(current_stream_wait=lambda: None)
_SIZES = types.SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 0, get_rdma_buffer_size_hint=lambda *_: 0)


def _from_all(value):
    values = []
    paddle.distributed.all_gather_object(values, value)
    return values


class Buffer:
    get_dispatch_config = get_combine_config = staticmethod(lambda _ranks: _SIZES)
    get_low_latency_rdma_size_hint = staticmethod(lambda *_: 0)

    def __init__(self, group, *_sizes, **_options):
        """Its kernels are launched in clusters, which older GPUs lack."""
        require("DeepEP", sm=(GPU.architecture, [90]), dtype=(GPU.dtype, ["bfloat16"]))
        require("DeepEP", ranks=(group.world_size, [2, 4, 8, 16, 24, 32, 64]))
        self._rank, self._ranks = group.rank, group.world_size

    def set_num_sms(self, *_arguments):
        """There is nothing to tune or to clean."""

    clean_low_latency_buffer = set_num_sms

    def get_dispatch_layout(self, _ids, experts, **_options):
        forbid("DeepEP's dispatch for prefill waits for the stream")
        self._each = experts // self._ranks
        return None, None, None, None, None

    @on_arrays
    def dispatch(self, x, topk_idx, topk_weights, **_options):
        parts = _from_all((x, topk_idx, topk_weights))
        x, ids, weights = map(np.concatenate, zip(*parts, strict=True))
        ids = np.where(ids // self._each == self._rank, ids % self._each, -1)
        wanted, start = (ids >= 0).any(1), sum(len(part[0]) for part in parts[: self._rank])
        handle = wanted, slice(start, start + len(topk_idx))
        counts = np.bincount(ids[ids >= 0], minlength=self._each).tolist()
        return x[wanted], ids[wanted], weights[wanted], counts, handle, _DONE

    @on_arrays
    def combine(self, x, handle, **_options):
        wanted, own = handle
        spread = np.zeros((len(wanted), x.shape[1]), x.dtype)
        spread[wanted] = x
        return sum(_from_all(spread))[own], None, _DONE

    @on_arrays
    def low_latency_dispatch(self, x, ids, _scale, room, experts, **_options):
        """Each of a rank's experts gets `room` rows for each rank. The handle says whose token each holds."""
        require("DeepEP", hidden_size=(x.shape[1], HIDDEN_SIZES), tokens=(len(x), range(room + 1)))
        each = experts // self._ranks
        rows = np.zeros((each, self._ranks * room, x.shape[1]), x.dtype)
        origins, counts = np.full((*rows.shape[:2], 3), -1), np.zeros(each, np.int32)
        for rank, (tokens, chosen) in enumerate(_from_all((x, ids))):
            for token, choice in np.argwhere(chosen // each == self._rank):
                expert = chosen[token, choice] % each
                rows[expert, counts[expert]], origins[expert, counts[expert]] = (
                    tokens[token],
                    (rank, token, choice),
                )
                counts[expert] += 1
        return rows, counts, origins, None, None

    @on_arrays
    def low_latency_combine(self, rows, ids, weights, origins, **_options):
        out, used = np.zeros((len(ids), rows.shape[2]), rows.dtype), origins[..., 0] >= 0
        for results, owners in _from_all((rows[used], origins[used])):
            for result, (rank, token, choice) in zip(results, owners, strict=True):
                if rank == self._rank:
                    out[token] += weights[token, choice] * result
        return out, None, None
