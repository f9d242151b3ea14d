"""Runs the layout detector's graph in a child process.

`paddle.inference` holds the GIL for the seconds that a page takes. In the caller's process, that would
stop the engine and every HTTP route.
"""

import logging
import os
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastdeploy_vl.core import host
from fastdeploy_vl.core.child_process import ChildProcess
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.runtime import check_paddle_version, import_paddle, paddle_folder

_MKL_AVX2 = "5"  # This value of MKL_DEBUG_CPU_TYPE chooses the AVX2 kernels.


class Outputs(NamedTuple):
    """Holds what the detector finds on one page."""

    rows: Array  # There is one for each box.
    masks: Array | None  # V3 has one for each row: booleans on a coarse grid over the whole page.


def start_graph(graph: Path, weights: Path) -> ChildProcess[Mapping[str, Array], Outputs]:
    """Loads the graph in a child process. The result takes a page's inputs, and returns its outputs."""
    paddle_folder()  # It says what to install if Paddle is missing.
    check_paddle_version()
    # A later child may start in another folder.
    load = partial(_Graph, graph.absolute(), weights.absolute())
    return ChildProcess("the layout detector", load, child_variables())


def child_variables() -> dict[str, str]:
    """Returns the environment variables that the child gets besides ours."""
    variables = {"CUDA_VISIBLE_DEVICES": ""}  # Paddle's GPU build must take no memory from the model.
    # Paddle's MKL runs slow generic kernels on AMD processors unless it is told otherwise. The same setting
    # would keep an Intel processor from AVX-512.
    if {"AuthenticAMD", "avx2"} <= host.cpu_flags():
        variables["MKL_DEBUG_CPU_TYPE"] = os.environ.get("MKL_DEBUG_CPU_TYPE", _MKL_AVX2)
    return variables


class _Graph:
    """The loaded graph, which exists only in the child."""

    def __init__(self, graph: Path, weights: Path) -> None:
        # The parent has warned about Paddle's version, and the GPUs are hidden on purpose.
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        import_paddle()
        from paddle import inference

        config = inference.Config(str(graph), str(weights))
        config.disable_glog_info()
        config.disable_mkldnn()  # oneDNN spoils PP-DocLayoutV2's reading order.
        config.set_cpu_math_library_num_threads(host.usable_cores())
        try:
            self._predictor = inference.create_predictor(config)
        except Exception as error:  # Paddle raises several types.
            raise CheckpointError(f"{graph} is not a graph that Paddle can load: {error}") from None

    def __call__(self, inputs: Mapping[str, Array]) -> Outputs:
        for name, array in inputs.items():
            self._predictor.get_input_handle(name).copy_from_cpu(array)
        self._predictor.run()
        names = self._predictor.get_output_names()
        rows, counts, *masks = (self._predictor.get_output_handle(name).copy_to_cpu() for name in names)
        count = counts[0]
        if not masks:
            return Outputs(rows[:count], None)
        return Outputs(rows[:count], masks[0][:count] != 0)
