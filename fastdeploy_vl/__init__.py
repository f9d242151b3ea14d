"""Vision-language models on PaddlePaddle. The names exported here are the whole Python interface."""

from typing import TYPE_CHECKING

from fastdeploy_vl.errors import CheckpointError, FastDeployVLError, InputError
from fastdeploy_vl.params import SamplingParams
from fastdeploy_vl.reply import Piece, Reply, Timings

if TYPE_CHECKING:
    from fastdeploy_vl.predictor import Predictor

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "FastDeployVLError",
    "InputError",
    "Piece",
    "Predictor",
    "Reply",
    "SamplingParams",
    "Timings",
]


def __getattr__(name: str) -> object:
    """Puts off importing Paddle until the predictor is asked for."""
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fastdeploy_vl.runtime import import_paddle

    import_paddle()
    from fastdeploy_vl.predictor import Predictor

    return Predictor
