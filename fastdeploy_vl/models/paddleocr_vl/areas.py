"""Holds the numbers of pixels at which the authors' pipeline lets PaddleOCR-VL see an image."""

from collections.abc import Mapping
from typing import Any

from fastdeploy_vl.inputs.patches import AreaOptions

REGION_AREA = AreaOptions(min_pixels=112_896, max_pixels=1_003_520)
SPOTTING_AREA = AreaOptions(min_pixels=112_896, max_pixels=1_605_632)


def with_area(options: Mapping[str, Any], area: AreaOptions) -> dict[str, Any]:
    """Gives the user's image options, with the limits of `area` where the user has set none."""
    given = AreaOptions.from_aliases(options)
    merged = area.merged_with(given)
    return given | {name: merged[name] for name in ("min_pixels", "max_pixels")}
