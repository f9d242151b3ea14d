"""Loads a checkpoint's tensors into the parameters of FastDeploy's layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from fastdeploy.model_executor.utils import default_weight_loader, process_weights_after_loading
from paddle import nn

from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import BY_NAME, Array


@dataclass(frozen=True)
class Source:
    """One tensor of the checkpoint, and the parameter that it goes into.

    FastDeploy's `weight_loader` gets the whole tensor as [in, out], and takes this rank's slice.
    """

    name: str
    shape: tuple[int, ...]  # This is the shape that Hugging Face stores.
    layer: nn.Layer
    parameter: str | None  # This is None if the tensor is another rank's.
    shard: tuple[Any, ...] = ()  # These are the loader's further arguments.
    adapt: Callable[[Array], Array] = np.asarray
    before_quantizing: Callable[[], None] | None = None

    def load(self, stored: StoredTensor, fd_config: Any) -> None:
        if self.parameter is None:
            return
        parameter = getattr(self.layer, self.parameter)
        dtype = BY_NAME[paddle.get_default_dtype()]
        values = np.ascontiguousarray(self.adapt(stored.floats(dtype)), dtype)
        tensor = to_tensor(values.copy(), paddle.get_device())  # A loader may keep the memory.
        loader = getattr(parameter, "weight_loader", None) or default_weight_loader(fd_config)
        loader(parameter, tensor.t().contiguous(), *self.shard)
        if self.before_quantizing:
            self.before_quantizing()
        if self.parameter != "bias":  # After a bias, the weight would be quantized a second time.
            finish_loading = process_weights_after_loading({self.name: self.layer}, fd_config)
            finish_loading(self.name, parameter)


def schemes_of(fd_config: Any) -> str:
    """Names the schemes that FastDeploy quantizes weights with. A mixed one has several parts."""
    config = fd_config.quant_config
    if config is None:
        return ""
    names = [
        config.name(),
        getattr(config, "dense_quant_type", None),
        getattr(config, "moe_quant_type", None),
    ]
    return " ".join(name for name in names if name)
