"""Provides as much of Paddle as the embedded engine uses, over torch.

`install` takes the kernels' library, and then `import paddle` gives these modules. Start at `tensor.py`,
whose tensors refuse what Paddle would get wrong on a GPU. `operators.py`, `layers.py` and `functional.py` are
Paddle's modules, and `binding.py` calls the real custom ops. A run says nothing about Paddle's own operators.
"""

import functools
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from tools.gpu_check.stand_in import binding, functional, layers, operators, tensor


def install(library: Path, *, emulated: bool) -> str:
    """Makes `import paddle` give the stand-in, and the package use `library`. Returns the GPU to use.

    An emulated machine has two, and the one to use is not the current one.
    """
    tensor.machine.emulated = emulated
    torch.backends.cuda.matmul.allow_tf32 = True  # Paddle may use TF32 too.
    sys.modules.update(
        {
            "paddle": operators,
            "paddle.nn": layers,
            "paddle.nn.functional": functional,
            "paddle.nn.initializer": layers,
            "paddle.nn.initializer.lazy_init": layers,
            "paddle.utils": binding,
            "paddle.utils.cpp_extension": binding,
        }
    )
    from fastdeploy_vl.ops import builder, native

    vars(builder).update(build=lambda *_: library, cuda_for=lambda _: SimpleNamespace())
    vars(native)["_load"] = functools.cache(lambda: native.Library("portable", builder.cuda_for([])))
    return "gpu:1" if emulated else "gpu:0"
