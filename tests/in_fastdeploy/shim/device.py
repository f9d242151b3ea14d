"""Makes the CPU answer as a CUDA device, and puts the stand-ins where FastDeploy looks for its kernels."""

import collections
import importlib
import sys
import types

import paddle

from tests.in_fastdeploy.shim import attention, layers, steps
from tests.in_fastdeploy.shim.arrays import KERNELS

_OPS = "fastdeploy.model_executor.ops.gpu"


class Event:
    def record(self):
        """On a CPU all work is done by the time it is asked for."""

    synchronize = record


def install():
    """Runs in the middle of `import fastdeploy`, before any layer is imported."""
    _answer_as_cuda()
    paddle.incubate.nn.functional.fused_rms_norm = layers.fused_rms_norm
    paddle.incubate.nn.functional.fused_bias_act = layers.fused_bias_act
    paddle.nn.quant.weight_quantize = layers.weight_quantize
    paddle.nn.quant.weight_only_linear = layers.weight_only_linear
    paddle.tensor.top_p_sampling = steps.top_p_sampling
    sys.modules["paddle.nn.functional.flash_attention"].flash_attn_unpadded = attention.flash_attn_unpadded

    ops = sys.modules[_OPS] = types.ModuleType(_OPS)
    ops.deep_gemm = sys.modules[f"{_OPS}.deep_gemm"] = types.ModuleType("deep_gemm")
    ops.deep_gemm.__getattr__ = _missing_kernel
    vars(ops).update(KERNELS, __getattr__=_missing_kernel, __path__=[])
    importlib.import_module("fastdeploy.model_executor.ops").gpu = ops
    sys.meta_path.insert(0, _TritonKernels())
    if manager := sys.modules.get("fastdeploy.cache_manager.prefix_cache_manager"):
        manager.get_all_visible_devices = lambda: "CUDA_VISIBLE_DEVICES=0"


def _answer_as_cuda():
    from fastdeploy.platforms import CUDAPlatform, current_platform

    current_platform.__class__ = CUDAPlatform  # other modules hold this object already
    current_platform.is_cuda = current_platform.available = lambda: True
    current_platform.is_cpu = lambda: False

    set_device, cuda = paddle.device.set_device, paddle.device.cuda
    properties = types.SimpleNamespace(major=8, minor=0, multi_processor_count=1, name="CPU")
    paddle.device.is_compiled_with_cuda = lambda: True
    paddle.device.set_device = paddle.set_device = lambda _name: set_device("cpu")
    paddle.device.get_device_properties = cuda.get_device_properties = lambda *_: properties
    paddle.version.cuda_archs = lambda: [80]
    cuda.get_device_capability = lambda *_: (8, 0)
    cuda.empty_cache = cuda.synchronize = lambda *_: None
    paddle.device.empty_cache = paddle.device.synchronize = cuda.empty_cache
    cuda.create_event = cuda.Event = Event
    for name in ("memory_reserved", "memory_allocated"):
        for query in (name, f"max_{name}", f"reset_max_{name}"):
            setattr(cuda, query, lambda *_: 0)
    paddle.Tensor.pin_memory = paddle.Tensor.cuda = lambda tensor, *_, **__: tensor


def _missing_kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_arguments, **_options):
        raise NotImplementedError(f"FastDeploy's kernel {name} has no stand-in")

    return refuse


class _TritonKernels:
    """Replaces the one Triton kernel in use, once its module has been imported."""

    def find_spec(self, name, path, _target=None):
        if name != "fastdeploy.model_executor.layers.sample.logprobs":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            module.count_greater_kernel = collections.defaultdict(lambda: steps.count_greater)  # by grid

        spec.loader.exec_module = execute_and_replace
        return spec
