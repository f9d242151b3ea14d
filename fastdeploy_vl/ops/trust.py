"""A GPU runs a kernel only once that kernel has agreed with its reference on that kind of GPU."""

import contextlib
import hashlib
import json
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import paddle
from filelock import FileLock

from fastdeploy_vl.core import devices, quantization
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16, DType
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.progress import progress_bar
from fastdeploy_vl.ops import native, selfcheck
from fastdeploy_vl.ops.dense import Activation
from fastdeploy_vl.ops.matrix import MatrixLayout
from fastdeploy_vl.ops.moe import Routing
from fastdeploy_vl.ops.selfcheck import SelfCheck

logger = logging.getLogger(__name__)
_checking = threading.Lock()

_FDVL_OK = 0  # This is the value of the kernels' `FdvlStatus` for success.
_OUT_OF_MEMORY = "out of memory"  # CUDA's and Paddle's messages both have these words.

Verdicts = dict[str, bool]  # by op: whether it agreed


def cases(check: SelfCheck) -> dict[str, list[Callable[[], float]]]:
    """Returns, for each op with a CUDA kernel, comparisons that reach every compiled variant."""
    head_dims = (64, 72, 128)
    latent_heads = (16, 32)
    latent_lengths = ((200, 1), (9, 0), (60, 7))
    # This LM head has enough inputs for the GEMM to split them among blocks (split-K), and unaligned rows.
    head = MatrixLayout(520, 67, quantization.WORD, bits=8)
    gated = MatrixLayout(520, 72, check.dtype, gated=True)
    grouped = MatrixLayout(40, 67, check.dtype, groups=3)
    # Each holds the widths of a key's own part, its shared part, and a value.
    key_parts = (128, 64, 128), (64, 160, 64), (64, 128, 64), (64, 32, 64)
    return {
        "embed": [check.embed],
        "linear": [
            *(partial(check.linear, rows, layout) for rows in (1, 17) for layout in (gated, grouped)),
            partial(check.linear, 97, gated, float_out=True),
            partial(check.quantized_linear, 3, head, Activation.GELU),
            *(partial(check.quantized_linear, rows) for rows in (1, 17, 97)),
        ],
        "adapted_linear": [
            check.adapted_linear,
            partial(check.adapted_linear, 1, gated),
            partial(check.adapted_linear, 17, MatrixLayout(64, 72, quantization.WORD, bits=4)),
        ],
        "adapted_experts": [partial(check.adapted_experts, 2), check.adapted_experts],
        "add_norm": [check.add_norm, partial(check.add_norm, width=2560, centred=False, added=False)],
        "varlen_attention": [partial(check.varlen_attention, head_dim=size) for size in head_dims],
        "prefix_attention": [check.prefix_attention],
        "shared_key_attention": [
            partial(check.shared_key_attention, sizes=sizes, causal=sizes[0] > 64) for sizes in key_parts
        ],
        "rotate_qk": [check.rotate_qk],
        "rope_cache": [check.rope_cache],
        "paged_attention": [partial(check.paged_attention, head_dim=size) for size in head_dims],
        "mla_rope_cache": [check.mla_rope_cache, partial(check.mla_rope_cache, absorbing=False)],
        "mla_attention": [partial(check.mla_attention, latent_lengths, heads) for heads in latent_heads],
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
        if kernels is None or not kernels.has_cuda or properties.major < native.MIN_COMPUTE_CAPABILITY // 10:
            return {}
        if gpu in kernels.verdicts and not again:
            return kernels.verdicts[gpu]
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # Processes take turns, where the cache is writable.
                stack.enter_context(FileLock(kernels.path.with_suffix(".lock")))
            kernels.verdicts[gpu] = vet_with(kernels, gpu, gpu, properties.name, again=again)
        return kernels.verdicts[gpu]


def vet_with(
    kernels: native.Library, gpu: str, device: str, gpu_name: str, *, again: bool = False
) -> Verdicts:
    """Checks the kernels that have no stored verdict yet, and marks those that agree as trusted.

    `gpu` is like "gpu:0", and `gpu_name` is its product name. The inputs are made on `device`.
    There are no verdicts if the GPU cannot run this build at all.
    """
    kernels.trusted[gpu] = set()
    if not _can_run_kernels(kernels, gpu):
        return {}
    record = _record_path(kernels, gpu_name)
    verdicts = {} if again else _load(record)
    ops = list(cases(SelfCheck()))
    if unchecked := [op for op in ops if op not in verdicts]:
        title = f"Checking the kernels on the {gpu_name} (first use only)"
        with progress_bar(title, len(unchecked)) as advance:
            for op in unchecked:
                with _blaming_on_failure(op, gpu, record, verdicts):
                    verdicts[op] = all(
                        _agrees(kernels, gpu, device, op, dtype) for dtype in (BFLOAT16, FLOAT16)
                    )
                _save(record, verdicts)
                advance(1)
    kernels.trusted[gpu] = {op for op in ops if verdicts[op]}
    if wrong := [op for op in ops if not verdicts[op]]:
        logger.warning(
            "On the %s these kernels failed the comparison with their references, which run instead: %s. "
            "`fastdeploy-vl doctor` compares them again",
            gpu_name,
            ", ".join(wrong),
        )
    return verdicts


def _can_run_kernels(kernels: native.Library, gpu: str) -> bool:
    """Tries an empty kernel, and warns with CUDA's reason if even that fails.

    The library has its own CUDA runtime, so it can need a newer driver than Paddle does.
    """
    kernels.device_errors.pop(gpu, None)
    if kernels.functions.fdvl_cuda_check_device(devices.gpu_index(gpu)) == _FDVL_OK:
        return True
    cause = kernels.functions.fdvl_cuda_last_error().decode()
    if _OUT_OF_MEMORY in cause:
        raise _memory_shortage(gpu, cause)
    kernels.device_errors[gpu] = cause
    logger.warning(
        "The CUDA kernels cannot run on %s: %s. If the driver is older than nvcc's toolkit needs, update it, "
        "or set CUDA_HOME to the toolkit of Paddle's CUDA version",
        gpu,
        cause,
    )
    return False


@contextlib.contextmanager
def _blaming_on_failure(op: str, gpu: str, record: Path, verdicts: Verdicts) -> Iterator[None]:
    """Keeps an op on record as wrong if its comparison fails, unless the kernel cannot be the cause."""
    _save(record, verdicts | {op: False})  # This comes first, since a faulty kernel can end the process.
    try:
        yield
    except Exception as error:  # Paddle raises several types, and a fault may have spoilt the CUDA context.
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY in str(error).lower():
            _save(record, verdicts)
            raise _memory_shortage(gpu, str(error).strip() or "out of memory") from error
        raise FastDeployVLError(
            f"the {op} kernel failed, and will not be used from the next start on: {error}"
        ) from error
    except (KeyboardInterrupt, SystemExit):
        _save(record, verdicts)
        raise


def _memory_shortage(gpu: str, cause: str) -> FastDeployVLError:
    return FastDeployVLError(f"not enough memory to check the kernels on {gpu}; free some: {cause}")


def _agrees(kernels: native.Library, gpu: str, device: str, op: str, dtype: DType) -> bool:
    """Tells whether the op's kernel passes all its comparisons in this type."""
    check = SelfCheck(device=device, dtype=dtype)
    kernels.declined.clear()
    kernels.trusted[gpu] = {op}
    try:
        agreed = all(case() <= check.tolerance for case in cases(check)[op])
    finally:
        kernels.trusted[gpu] = set()
    # If the kernel declined a call's sizes, the reference ran instead and was compared with itself.
    return agreed and not kernels.declined


def _record_path(kernels: native.Library, gpu_name: str) -> Path:
    """Returns the file of verdicts. They hold for one build, one model of GPU, and the code that checks."""
    digest = hashlib.sha256(gpu_name.encode())
    for source in (__file__, selfcheck.__file__):
        digest.update(Path(source).read_bytes())
    return kernels.path.with_suffix(f".{digest.hexdigest()[:8]}.json")


def _load(record: Path) -> Verdicts:
    try:
        return {op: agreed is True for op, agreed in json.loads(record.read_bytes()).items()}
    except (OSError, ValueError, AttributeError):  # It is missing or damaged.
        return {}


def _save(record: Path, verdicts: Verdicts) -> None:
    with contextlib.suppress(OSError):  # A read-only cache only means checking at every start.
        record.write_text(json.dumps(verdicts))
