"""PP-DocLayoutV2 and V3, which find a page's regions. They are static graphs for `paddle.inference`."""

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
from fastdeploy_vl.models.paddleocr_vl.detections import V2_COLUMNS, V3_COLUMNS, Detection, kept_detections
from fastdeploy_vl.models.paddleocr_vl.detector_process import start_graph

FILES = "inference.yml", "inference.json", "inference.pdiparams"
_CUBIC = -0.75  # OpenCV's kernel


class _Step(BaseModel):
    """Of any type, with PaddleX's defaults."""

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
        import yaml  # so that only this needs it

        settings, graph, weights = (folder / name for name in FILES)
        try:
            self._settings = parse(
                _Settings, yaml.safe_load(read_text(settings)), str(settings), CheckpointError
            )
        except yaml.YAMLError as error:
            raise CheckpointError(f"{settings} is not valid YAML: {error}") from None
        read_bytes(graph, 99), read_bytes(weights, 99)  # they name what is missing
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
        return kept_detections(rows, self._settings.label_list, page.size, masks)

    def inputs(self, page: Image.Image) -> dict[str, Array]:
        pixels = np.asarray(page)
        for step in self._settings.Preprocess:
            if step.type == "Resize":
                pixels = np.rint(
                    _resized(_resized(pixels, step.target_size[0], 0), step.target_size[1], 1)
                ).clip(0, 255)
            elif step.type == "NormalizeImage":
                pixels = pixels / (255 if step.is_scale else 1)
                pixels = (
                    (pixels - step.mean) / step.std
                    if step.norm_type in (None, "", "none", "mean_std")
                    else pixels
                )
        shape = np.array([pixels.shape[:2]], FLOAT32)
        image = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], FLOAT32)
        return {"im_shape": shape, "image": image, "scale_factor": (shape / page.size[::-1]).astype(FLOAT32)}


def _resized(pixels: Array, length: int, axis: int) -> Array:
    """From four neighbours, as OpenCV does. Pillow would also smooth, which the detector is not used to."""
    centres = (np.arange(length) + 0.5) * pixels.shape[axis] / length - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)[:, None]
    far = np.abs(taps - centres)
    weights = np.where(
        far <= 1, ((_CUBIC + 2) * far - _CUBIC - 3) * far**2 + 1, _CUBIC * (((far - 5) * far + 8) * far - 4)
    )
    shape = (-1, 1, 1) if axis == 0 else (-1, 1)
    parts = [
        pixels.take(tap, axis, mode="clip") * weight.astype(FLOAT32).reshape(shape)
        for tap, weight in zip(taps, weights, strict=True)
    ]
    result: Array = np.sum(parts, axis=0)
    return result
