"""A GPU runs a kernel only once that kernel has agreed with its reference on that kind of GPU."""

import contextlib
import hashlib
import json
import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import paddle
from filelock import FileLock

from fastdeploy_vl.core import devices, quantization
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16, DType
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.progress import progress_bar
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.dense import Activation
from fastdeploy_vl.ops.matrix import MatrixLayout
from fastdeploy_vl.ops.moe import Routing
from fastdeploy_vl.ops.selfcheck import SelfCheck

logger = logging.getLogger(__name__)
_checking = threading.Lock()

Verdicts = dict[str, bool]  # by op: whether it agreed


def cases(check: SelfCheck) -> dict[str, list[Callable[[], float]]]:
    """For each op with a CUDA kernel, inputs that reach every compiled variant."""
    head_dims, latent_heads = (64, 72, 128), (16, 32)
    head = MatrixLayout(520, 67, quantization.WORD, bits=8)  # a split depth, and rows that are not aligned
    plain = MatrixLayout(520, 72, check.dtype, gated=True), MatrixLayout(40, 67, check.dtype, groups=3)
    key_parts = (128, 64, 128), (64, 128, 64), (64, 32, 64)
    return {
        "embed": [check.embed],
        "linear": [
            *(partial(check.linear, rows, layout) for rows in (1, 17) for layout in plain),
            partial(check.linear, 97, plain[0], float_out=True),
            partial(check.quantized_linear, 3, head, Activation.GELU),
            *(partial(check.quantized_linear, rows) for rows in (1, 17, 97)),
        ],
        "adapted_linear": [
            check.adapted_linear,
            partial(check.adapted_linear, 1, plain[0]),
            partial(check.adapted_linear, 17, MatrixLayout(64, 72, quantization.WORD, bits=4)),
        ],
        "adapted_experts": [partial(check.adapted_experts, 2), check.adapted_experts],
        "add_norm": [check.add_norm, partial(check.add_norm, width=2560, centred=False, added=False)],
        "varlen_attention": [partial(check.varlen_attention, head_dim=size) for size in head_dims],
        "shared_key_attention": [
            partial(check.shared_key_attention, sizes=sizes, causal=sizes[0] > 64) for sizes in key_parts
        ],
        "rotate_qk": [check.rotate_qk],
        "rope_cache": [check.rope_cache],
        "paged_attention": [partial(check.paged_attention, head_dim=size) for size in head_dims],
        "mla_rope_cache": [check.mla_rope_cache, partial(check.mla_rope_cache, absorbing=False)],
        "mla_attention": [partial(check.mla_attention, ((200, 1), (9, 0), (60, 7)), n) for n in latent_heads],
        "moe_route": [check.moe_route, partial(check.moe_route, 17, 64, Routing(6), biased=False)],
        "moe_experts": [
            *(partial(check.moe_experts, tokens, hidden=200, inner=104) for tokens in (1, 17, 97, 401)),
            *(partial(check.quantized_experts, tokens, 3, 2, 136, 40) for tokens in (1, 17, 33, 150)),
        ],
        "sample": [partial(check.sample, 12, 2501)],
    }


def vet(gpu: str, *, again: bool = False) -> Verdicts:
    """Decides which kernels `gpu` may run. Verdicts are kept beside the build; `again` renews them."""
    kernels = native.library()
    with _checking, devices.using(gpu):
        properties = paddle.device.cuda.get_device_properties(gpu)
        if kernels is None or not kernels.has_cuda or properties.major < native.OLDEST_GPU // 10:
            return {}
        if gpu in kernels.verdicts and not again:
            return kernels.verdicts[gpu]
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # one process at a time, where the cache is writable
                stack.enter_context(FileLock(kernels.path.with_suffix(".lock")))
            kernels.verdicts[gpu] = vet_with(kernels, gpu, gpu, properties.name, again=again)
        return kernels.verdicts[gpu]


def vet_with(kernels: native.Library, gpu: str, device: str, model: str, *, again: bool = False) -> Verdicts:
    """`gpu` is as `native.gpu_of` names it, and `device` is where tensors are made."""
    record = kernels.path.with_suffix(f".{hashlib.sha256(model.encode()).hexdigest()[:8]}.json")
    verdicts: Verdicts = {}
    if not again:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            verdicts = {op: agreed is True for op, agreed in json.loads(record.read_bytes()).items()}
    ops = list(cases(SelfCheck()))
    if unchecked := [op for op in ops if op not in verdicts]:
        with progress_bar(f"Checking the kernels on the {model} (first use only)", len(unchecked)) as advance:
            for op in unchecked:
                verdicts[op] = False  # on record first, since a faulty kernel can take the process with it
                _save(record, verdicts)
                try:
                    verdicts[op] = all(
                        _agrees(kernels, gpu, device, op, dtype) for dtype in (BFLOAT16, FLOAT16)
                    )
                except KeyboardInterrupt:
                    _save(record, {name: agreed for name, agreed in verdicts.items() if name != op})
                    raise
                _save(record, verdicts)
                advance(1)
    kernels.trusted[gpu] = {op for op in ops if verdicts[op]}
    if wrong := [op for op in ops if not verdicts[op]]:
        logger.warning(
            "On the %s these kernels failed the comparison with their references, which run instead: %s. "
            "`fastdeploy-vl doctor` compares them again",
            model,
            ", ".join(wrong),
        )
    return verdicts


def _agrees(kernels: native.Library, gpu: str, device: str, op: str, dtype: DType) -> bool:
    check = SelfCheck(device=device, dtype=dtype)
    kernels.declined.clear()
    kernels.trusted[gpu] = {op}
    try:
        agreed = all(case() <= check.tolerance for case in cases(check)[op])
    except Exception as error:  # Paddle raises several types, and a fault may have spoilt the CUDA context
        raise FastDeployVLError(
            f"the {op} kernel failed, and will not be used from the next start on: {error}"
        ) from error
    finally:
        kernels.trusted[gpu] = set()
    return agreed and not kernels.declined  # else the reference was compared with itself


def _save(record: Path, verdicts: Verdicts) -> None:
    with contextlib.suppress(OSError):  # a read-only cache only means checking at every start
        record.write_text(json.dumps(verdicts))
