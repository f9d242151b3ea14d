"""Makes the CPU answer as a CUDA device, and puts the stand-ins where FastDeploy looks for its kernels."""

import collections
import contextlib
import functools
import importlib
import sys
import types
from unittest import mock

import paddle
import pynvml
from paddle.device.cuda import graphs as cuda_graphs

from tests.in_fastdeploy.shim import (
    attention,
    deep_ep,
    experts,
    graphs,
    layers,
    own_kernels,
    queues,
    source,
    steps,
)
from tests.in_fastdeploy.shim.arrays import KERNELS
from tests.in_fastdeploy.shim.gpu import GPU, SIXTEEN_BITS
from tests.in_fastdeploy.shim.memory import host_copy

__all__ = ["experts", "install", "queues"]  # importing a module of stand-ins registers them

WARM_UP_TOKENS = 4  # of each dummy prompt: FastDeploy's 8,192 for every graph would take a CPU an hour
_SPARE_BYTES = 2 << 30  # what the GPU has left once the model is loaded
_OPS = "fastdeploy.model_executor.ops.gpu"


def synchronize(*_arguments):
    """On a CPU all work is done by the time it is asked for."""
    graphs.forbid("synchronize waits for the stream")


class Event:
    synchronize = synchronize

    def record(self):
        """See `synchronize`."""


def install():
    """Runs in the middle of `import fastdeploy`, before any layer is imported."""
    _answer_as_cuda()
    _compute_in_float32()
    _measure_memory()
    own_kernels.install()
    paddle.incubate.nn.functional.fused_rms_norm = layers.fused_rms_norm
    paddle.incubate.nn.functional.fused_bias_act = layers.fused_bias_act
    paddle.matmul = layers.matmul
    paddle.nn.quant.weight_quantize = layers.weight_quantize
    paddle.nn.quant.weight_only_linear = layers.weight_only_linear
    paddle.tensor.top_p_sampling = steps.top_p_sampling
    flash = sys.modules["paddle.nn.functional.flash_attention"]
    flash.flash_attn_unpadded = attention.flash_attn_unpadded
    flash.flash_attention_v3_varlen = attention.flash_attention_v3_varlen
    paddle.distributed.communication.deep_ep = deep_ep

    ops = sys.modules[_OPS] = types.ModuleType(_OPS)
    ops.deep_gemm = sys.modules[f"{_OPS}.deep_gemm"] = types.ModuleType("deep_gemm")
    ops.deep_gemm.__getattr__ = _missing_kernel
    compiled = {name: KERNELS[name] for name in source.op_names() & KERNELS.keys()}
    vars(ops).update(compiled, __getattr__=_missing_kernel, __path__=[])
    importlib.import_module("fastdeploy.model_executor.ops").gpu = ops
    sys.meta_path.insert(0, _AfterImport())
    if manager := sys.modules.get("fastdeploy.cache_manager.prefix_cache_manager"):
        manager.get_all_visible_devices = lambda: "CUDA_VISIBLE_DEVICES=0"


def _answer_as_cuda():
    from fastdeploy.platforms import CUDAPlatform, current_platform

    current_platform.__class__ = CUDAPlatform  # other modules hold this object already
    current_platform.is_cuda = current_platform.available = lambda: True
    current_platform.is_cpu = lambda: False

    def properties(*_device):
        major, minor = divmod(GPU.architecture, 10)
        return types.SimpleNamespace(major=major, minor=minor, multi_processor_count=1, name="stand-in")

    set_device, cuda = paddle.device.set_device, paddle.device.cuda
    paddle.device.is_compiled_with_cuda = lambda: True
    paddle.device.set_device = paddle.set_device = lambda _name: set_device("cpu")
    paddle.get_device = lambda: own_kernels.DEVICE
    paddle.device.get_device_properties = cuda.get_device_properties = properties
    paddle.version.cuda_archs = lambda: [80, 90]
    cuda.get_device_capability = lambda *_: divmod(GPU.architecture, 10)
    paddle.device.empty_cache = cuda.empty_cache = lambda: None
    paddle.device.synchronize = cuda.synchronize = synchronize
    cuda.create_event = cuda.Event = Event
    cuda_graphs.CUDAGraph = graphs.Graph
    paddle.Tensor.pin_memory = paddle.Tensor.cpu = host_copy

    to_tensor, index = paddle.to_tensor, paddle.Tensor.__getitem__

    def upload(data, dtype=None, place=None, stop_gradient=True):
        graphs.forbid("to_tensor copies from the host and waits for the stream")
        return to_tensor(data, _widened(dtype), None, stop_gradient)

    def copy_to_device(tensor, *_arguments, **_options):
        graphs.forbid("cuda copies from the host and waits for the stream")
        return tensor.clone()

    def noted_index(tensor, where):
        graphs.note_owner(tensor)
        return index(tensor, where)

    paddle.to_tensor, paddle.Tensor.__getitem__ = upload, noted_index
    paddle.Tensor.cuda = copy_to_device


def _widened(value):
    return "float32" if isinstance(value, str) and value in SIXTEEN_BITS else value


def _compute_in_float32():
    """Paddle's CPU build has few kernels in 16 bits, and the recordings are in float32."""

    def widening(function):
        @functools.wraps(function)
        def call(*arguments, **options):
            return function(*map(_widened, arguments), **{name: _widened(v) for name, v in options.items()})

        return call

    def declare(dtype):
        GPU.dtype = dtype

    paddle.set_default_dtype, paddle.get_default_dtype = declare, lambda: GPU.dtype
    paddle.amp.auto_cast = lambda *_, **__: contextlib.nullcontext()
    paddle.full, paddle.zeros = widening(paddle.full), widening(paddle.zeros)
    paddle.Tensor.cast, paddle.Tensor.astype = widening(paddle.Tensor.cast), widening(paddle.Tensor.astype)
    paddle.nn.Layer.create_parameter = widening(paddle.nn.Layer.create_parameter)


def _measure_memory():
    """By Paddle's count of its tensors on the host, halved for 16 bits."""
    core, cuda = paddle.base.core, paddle.device.cuda
    for name in ("memory_reserved", "memory_allocated"):
        setattr(cuda, name, lambda *_: core.host_memory_stat_current_value("Allocated", 0) // 2)
        setattr(cuda, f"max_{name}", lambda *_: core.host_memory_stat_peak_value("Allocated", 0) // 2)
        setattr(cuda, f"reset_max_{name}", lambda *_: core.host_memory_stat_reset_peak_value("Allocated", 0))

    def memory(total):
        used = cuda.memory_allocated()
        return types.SimpleNamespace(total=total, used=used, free=total - used)

    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    pynvml.nvmlDeviceGetHandleByIndex = lambda _index: cuda.memory_allocated() + _SPARE_BYTES
    pynvml.nvmlDeviceGetMemoryInfo = memory


def _missing_kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_arguments, **_options):
        raise NotImplementedError(f"FastDeploy's kernel {name} has no stand-in")

    return refuse


def _replace_triton_kernel(module):
    module.count_greater_kernel = collections.defaultdict(lambda: steps.count_greater)  # by grid


def _shorten_warm_up(module):
    """The dummy prompts still get the blocks of their full length."""
    plan = module.GPUModelRunner.get_input_length_list

    def shortened(*arguments, **options):
        lengths, *rest = plan(*arguments, **options)
        return [min(length, WARM_UP_TOKENS) for length in lengths], *rest

    module.GPUModelRunner.get_input_length_list = shortened


def _note_warm_up(module):
    for name in ("determine_available_memory", "graph_optimize_and_warm_up_model"):
        warming_up = mock.patch.object(GPU, "warming_up", new=True)
        setattr(module.GpuWorker, name, warming_up(getattr(module.GpuWorker, name)))


_ADJUSTMENTS = {
    "fastdeploy.model_executor.layers.sample.logprobs": _replace_triton_kernel,
    "fastdeploy.worker.gpu_model_runner": _shorten_warm_up,
    "fastdeploy.worker.gpu_worker": _note_warm_up,
    "fastdeploy_vl.plugin.worker.model_setup": own_kernels.widen_declared_types,
}


class _AfterImport:
    """Adjusts the modules that cannot be imported this early."""

    def find_spec(self, name, path, _target=None):
        if name not in _ADJUSTMENTS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_adjust(module):
            execute(module)
            _ADJUSTMENTS[name](module)

        spec.loader.exec_module = execute_and_adjust
        return spec
