"""The predictor's options, which docs/api.md describes."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastdeploy_vl.core.dtypes import check_dtype
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.quantization import check_scheme
from fastdeploy_vl.core.validation import boolean, brief, number, whole_number

# These options are whole numbers. Each has a minimum, and may have a maximum.
_BOUNDS = {
    "max_model_len": (2,),
    "max_num_seqs": (1,),
    "max_num_batched_tokens": (1,),
    "kv_cache_bytes": (1,),
    "num_threads": (1, 1024),
    "pipeline_parallel_size": (1,),
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The engine's options. Constructing them rejects bad values."""

    revision: str | None = None
    lora_modules: Mapping[str, str | os.PathLike[str]] | None = None
    device: str = "auto"
    pipeline_parallel_size: int = 1
    dtype: str = "auto"
    quantization: str | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 32
    max_num_batched_tokens: int = 2048
    enable_prefix_caching: bool = True
    kv_cache_bytes: int | None = None
    gpu_memory_utilization: float = 1.0
    mm_processor_kwargs: Mapping[str, Any] | None = None
    num_threads: int | None = None

    def __post_init__(self) -> None:
        check_scheme(self.quantization)
        check_dtype(self.dtype)
        if not (isinstance(self.device, str) and re.fullmatch(r"auto|cpu|gpu(:\d+)?", self.device)):
            raise InputError(f"device must be auto, cpu, gpu or gpu:N, not {brief(self.device)}")
        boolean("enable_prefix_caching", self.enable_prefix_caching)
        number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1)
        _check_lora_modules(self.lora_modules)
        for name, bounds in _BOUNDS.items():
            value = getattr(self, name)
            default = getattr(EngineOptions, name)
            if value is None and default is None:
                continue
            object.__setattr__(self, name, whole_number(name, value, *bounds))


def _check_lora_modules(modules: object) -> None:
    if modules is None:
        return
    if not isinstance(modules, Mapping) or not all(isinstance(name, str) and name for name in modules):
        raise InputError(f"lora_modules must map names to adapters' folders, not be {brief(modules)}")
