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

# This is float16's largest value. Real features stay far below, and the decoder's sums could overflow.
_MAX_MAGNITUDE = 65504.0


def _accept_no_encoder(_identity: bytes) -> bool:
    return False


@dataclass(frozen=True)
class FeatureRules:
    """Says which features a model accepts. Nothing that comes with the features is trusted."""

    width: int = 0
    is_own_encoder: Callable[[bytes], bool] = _accept_no_encoder  # It is given an embedding's identity.

    def checked(
        self, source: Any, processor: Processor[Any], *, many: bool, max_rows: int
    ) -> tuple[Array, Iterator[Expansion]]:
        """Returns a float32 copy, which the caller cannot change, and the expansions that it may have."""
        if isinstance(source, Base64Embedding):
            source = source.decoded()
        if isinstance(source, ImageEmbedding):
            return self._checked_embedding(source, processor, many=many, max_rows=max_rows)
        return self._checked_bare(source, processor, max_rows)

    def _checked_embedding(
        self, embedding: ImageEmbedding, processor: Processor[Any], *, many: bool, max_rows: int
    ) -> tuple[Array, Iterator[Expansion]]:
        features, expansion = embedding.form(self.is_own_encoder, many=many)
        features = self._checked_copy(features, max_rows)
        possible_expansions = map(processor.expansion, processor.grids(len(features)))
        if expansion not in possible_expansions:
            raise InputError("the embedding's layout does not fit its features, or this model")
        return features, iter([expansion])

    def _checked_bare(
        self, source: Any, processor: Processor[Any], max_rows: int
    ) -> tuple[Array, Iterator[Expansion]]:
        fields = _as_fields(source)
        features = self._checked_copy(_as_array(fields["image_embeds"]), max_rows)
        grids = processor.grids(len(features))
        given_grid = fields.get("image_grid_thw")
        unit = processor.grid_unit
        if given_grid is not None and unit:
            thw = np.ravel(given_grid).tolist()
            grids = [(columns, rows) for columns, rows in grids if thw == [1, rows * unit, columns * unit]]
        if not grids:
            within = "" if given_grid is None else f" in the grid {brief(given_grid)}"
            raise InputError(f"no image of this model has {len(features)} rows of features{within}")
        return features, map(processor.expansion, grids)

    def _checked_copy(self, features: Array, max_rows: int) -> Array:
        """Checks the shape and the values, and returns a copy as float32 [rows, width]."""
        if features.ndim not in (2, 3) or features.shape[-1] != self.width or not features.size:
            raise InputError(f"features must have the shape [rows, {self.width}], not {list(features.shape)}")
        rows = features.size // self.width
        if rows > max_rows:
            raise InputError(f"the features are too long: {rows} rows, in a context of {max_rows} tokens")
        with np.errstate(over="ignore"):
            features = features.astype(FLOAT32).reshape(rows, -1)
        in_range = features.min() >= -_MAX_MAGNITUDE and features.max() <= _MAX_MAGNITUDE  # NaN fails this.
        if not in_range:
            raise InputError(f"the features hold NaN or infinity, or values beyond {_MAX_MAGNITUDE:,.0f}")
        return features


def split_features(given: Any, grid_unit: int) -> Any:
    """Splits the bare features of several images, and returns anything else as it is.

    The features are either stacked, or lie end to end with a grid for each image.
    """
    if not are_features(given) or isinstance(given, ImageEmbedding):
        return given
    fields = _as_fields(given)
    features = _as_array(fields["image_embeds"])
    if fields.get("image_grid_thw") is None or not grid_unit:
        return list(features) if features.ndim == 3 else [features]
    grids = np.asarray(fields["image_grid_thw"])
    if grids.ndim != 2 or len(grids) == 1:
        return [given]
    if grids.dtype.kind not in "iu" or features.ndim != 2:
        raise InputError("several images need features [rows, width] and whole numbers in image_grid_thw")
    rows_per_image = grids.prod(axis=1) // grid_unit**2
    boundaries = np.cumsum(rows_per_image)[:-1]
    return [
        {"image_embeds": part, "image_grid_thw": grid}
        for part, grid in zip(np.split(features, boundaries), grids, strict=True)
    ]


def _as_fields(source: Any) -> Mapping[str, Any]:
    """Returns bare features in their long form: a dict with `image_embeds`, and perhaps `image_grid_thw`."""
    return source if isinstance(source, Mapping) else {"image_embeds": source}


def _as_array(features: Any) -> Array:
    """Returns an array or a tensor as a NumPy array."""
    if hasattr(features, "detach"):
        # NumPy would get Paddle's bfloat16 as integers, and torch's not at all.
        features = features.detach().cpu().float()
    return np.asarray(features)
