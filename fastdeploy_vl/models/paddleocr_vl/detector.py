"""Finds a page's regions with PP-DocLayoutV2 or V3, which are static graphs for `paddle.inference`."""

from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, PositiveFloat, PositiveInt

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.checkpoint.files import read_bytes, read_text
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.validation import parse
from fastdeploy_vl.models.paddleocr_vl.detections import V2_COLUMNS, V3_COLUMNS, Detection, filter_detections
from fastdeploy_vl.models.paddleocr_vl.detector_process import start_graph

FILES = "inference.yml", "inference.json", "inference.pdiparams"
_CUBIC = -0.75  # This is the coefficient of OpenCV's bicubic kernel.
_PROBE_BYTES = 99  # Reading this much of a file shows whether it is missing or a Git LFS pointer.


class _Step(BaseModel):
    """A preprocessing step of any type in inference.yml. The defaults are PaddleX's."""

    type: Literal["Resize", "NormalizeImage", "Permute"]
    target_size: tuple[PositiveInt, PositiveInt] = (800, 800)
    keep_ratio: Literal[False] = False
    interp: Literal[2] = 2
    is_scale: bool = True
    norm_type: str | None = None
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)


class _Settings(BaseModel):
    Preprocess: list[_Step]
    label_list: list[str]


class Detector:
    """Finds a page's regions. The graph runs on the CPU in a child process, for one page at a time."""

    def __init__(self, folder: Path) -> None:
        import yaml  # It is imported late, so that only the detector needs it.

        settings, graph, weights = (folder / name for name in FILES)
        try:
            values = yaml.safe_load(read_text(settings))
        except yaml.YAMLError as error:
            raise CheckpointError(f"{settings} is not valid YAML: {error}") from None
        self._settings = parse(_Settings, values, str(settings), CheckpointError)
        read_bytes(graph, _PROBE_BYTES)
        read_bytes(weights, _PROBE_BYTES)
        self._identity = [digest_of(folder / name) for name in FILES]
        self._run_graph = start_graph(graph, weights)

    def __repr__(self) -> str:
        return f"Detector({self._identity})"

    def find(self, page: Image.Image) -> list[Detection]:
        """Returns the page's regions in reading order. Any thread may call this."""
        rows, masks = self._run_graph(self.inputs(page))
        if rows.shape[1:] not in ((V2_COLUMNS,), (V3_COLUMNS,)):
            raise CheckpointError(
                f"the layout detector is neither PP-DocLayoutV2 nor V3: its output has the shape {rows.shape}"
            )
        return filter_detections(rows, self._settings.label_list, page.size, masks)

    def inputs(self, page: Image.Image) -> dict[str, Array]:
        """Preprocesses a page, and returns the graph's inputs by name."""
        pixels = np.asarray(page)
        for step in self._settings.Preprocess:
            if step.type == "Resize":
                pixels = _resize(pixels, step.target_size)
            elif step.type == "NormalizeImage":
                pixels = pixels / (255 if step.is_scale else 1)
                if step.norm_type in (None, "", "none", "mean_std"):
                    pixels = (pixels - step.mean) / step.std
        shape = np.array([pixels.shape[:2]], FLOAT32)
        image = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], FLOAT32)  # [1, 3, height, width]
        scale_factor = (shape / (page.height, page.width)).astype(FLOAT32)
        return {"im_shape": shape, "image": image, "scale_factor": scale_factor}


def _resize(pixels: Array, target_size: tuple[int, int]) -> Array:
    """Resizes bicubically, as OpenCV does. Pillow would also smooth, which the detector is not used to."""
    height, width = target_size
    pixels = _resize_axis(pixels, height, axis=0)
    pixels = _resize_axis(pixels, width, axis=1)
    rounded: Array = np.rint(pixels).clip(0, 255)
    return rounded


def _resize_axis(pixels: Array, length: int, axis: int) -> Array:
    """Interpolates each new pixel from its four nearest neighbours along one axis."""
    centres = (np.arange(length) + 0.5) * pixels.shape[axis] / length - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)[:, None]  # [4, length]
    weights = _cubic_weights(np.abs(taps - centres))
    shape = (-1, 1, 1) if axis == 0 else (-1, 1)
    parts = [
        pixels.take(tap, axis, mode="clip") * weight.astype(FLOAT32).reshape(shape)
        for tap, weight in zip(taps, weights, strict=True)
    ]
    result: Array = np.sum(parts, axis=0)
    return result


def _cubic_weights(distance: Array) -> Array:
    """Evaluates the bicubic kernel at distances of up to two pixels."""
    near = ((_CUBIC + 2) * distance - _CUBIC - 3) * distance**2 + 1
    far = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    weights: Array = np.where(distance <= 1, near, far)
    return weights
