"""Checks the features that come in place of an image's pixels: embeddings, or bare arrays."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.inputs.embedding import Base64Embedding, Expansion, ImageEmbedding, are_features
from fastdeploy_vl.inputs.processor import Processor

_LARGEST = 65504.0  # of float16. Real features stay far below, and the decoder's sums could overflow.


@dataclass(frozen=True)
class FeatureRules:
    """What a model accepts. Nothing that comes with the features is trusted."""

    width: int = 0
    is_own_encoder: Callable[[bytes], bool] = frozenset[bytes]().__contains__  # given an embedding's identity

    def checked(
        self, source: Any, processor: Processor[Any], *, many: bool, max_rows: int
    ) -> tuple[Array, Iterator[Expansion]]:
        """A float32 copy, which the caller can no longer change, and the expansions that it may have."""
        source = source.decoded() if isinstance(source, Base64Embedding) else source
        if isinstance(source, ImageEmbedding):
            features, own = source.form(self.is_own_encoder, many=many)
            features = self._values(features, max_rows)
            if own not in map(processor.expansion, processor.grids(len(features))):
                raise InputError("the embedding's layout does not fit its features, or this model")
            return features, iter([own])
        given = source if isinstance(source, Mapping) else {"image_embeds": source}
        features = self._values(_as_array(given["image_embeds"]), max_rows)
        grids = processor.grids(len(features))
        if (grid := given.get("image_grid_thw")) is not None and processor.grid_unit:
            sizes, unit = np.ravel(grid).tolist(), processor.grid_unit
            grids = [(columns, rows) for columns, rows in grids if sizes == [1, rows * unit, columns * unit]]
        if not grids:
            within = "" if grid is None else f" in the grid {brief(grid)}"
            raise InputError(f"no image of this model has {len(features)} rows of features{within}")
        return features, map(processor.expansion, grids)

    def _values(self, features: Array, max_rows: int) -> Array:
        if features.ndim not in (2, 3) or features.shape[-1] != self.width or not features.size:
            raise InputError(f"features must have the shape [rows, {self.width}], not {list(features.shape)}")
        if (rows := features.size // self.width) > max_rows:
            raise InputError(f"the features are too long: {rows} rows, in a context of {max_rows} tokens")
        with np.errstate(over="ignore"):
            features = features.astype(FLOAT32).reshape(rows, -1)
        if not (features.min() >= -_LARGEST and features.max() <= _LARGEST):
            raise InputError(f"the features hold NaN or infinity, or values beyond {_LARGEST:,.0f}")
        return features


def each_image(given: Any, grid_unit: int) -> Any:
    """Parts the bare features of several images, stacked or end to end with a grid for each. Others pass."""
    if not are_features(given) or isinstance(given, ImageEmbedding):
        return given
    fields = given if isinstance(given, Mapping) else {"image_embeds": given}
    features = _as_array(fields["image_embeds"])
    if fields.get("image_grid_thw") is None or not grid_unit:
        return list(features) if features.ndim == 3 else [features]
    grids = np.asarray(fields["image_grid_thw"])
    if grids.ndim != 2 or len(grids) == 1:
        return [given]
    if grids.dtype.kind not in "iu" or features.ndim != 2:
        raise InputError("several images need features [rows, width] and whole numbers in image_grid_thw")
    ends = np.cumsum(grids.prod(axis=1) // grid_unit**2)[:-1]
    return [
        {"image_embeds": part, "image_grid_thw": grid}
        for part, grid in zip(np.split(features, ends), grids, strict=True)
    ]


def _as_array(features: Any) -> Array:
    """NumPy gets the bfloat16 of Paddle as integers, and that of torch not at all."""
    return np.asarray(features.detach().cpu().float() if hasattr(features, "detach") else features)
