"""An image that has been encoded ahead of time. Users' pickles name this module and these classes."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import InputError


@dataclass(frozen=True, eq=False)
class Expansion:
    """The tokens that an image's placeholder becomes."""

    token_ids: list[int]
    rows: Array  # which of them take features
    positions: Array | None  # with 3D RoPE: [3, tokens], counted from the first token's position


@dataclass(frozen=True, eq=False)
class ImageEmbedding:
    """From `Predictor.encode_images`. It stands in for its image with any predictor of the same model."""

    features: Array = field(repr=False)  # float32 [rows, hidden]
    _expansion: Expansion = field(repr=False)
    _shape: tuple[int, ...]  # that `features` had when they were made
    _encoder: bytes = field(repr=False)  # names the weights that made it
    _among_many: "ImageEmbedding | None" = field(default=None, repr=False)  # see `Processor.many_images`

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of version 1 have another name for the last field."""
        vars(self).update({name.replace("_crowded", "_among_many"): value for name, value in state.items()})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.features, dtype) if copy else np.asarray(self.features, dtype)

    @classmethod
    def of(cls, forms: Sequence[tuple[Array, Expansion]], encoder: bytes) -> "ImageEmbedding":
        """From an image's features and expansion, followed by those among many images if they differ."""
        (features, expansion), *rest = forms
        return cls(features, expansion, features.shape, encoder, cls.of(rest, encoder) if rest else None)

    def checked(self, label: str, encoders: Container[bytes], *, many: bool) -> tuple[Array, Expansion]:
        """The features are a copy, which the caller can no longer change."""
        if many and self._among_many:
            return self._among_many.checked(label, encoders, many=False)
        if self._encoder not in encoders:
            raise InputError(f"{label}: this embedding was made by another model, or with other weights")
        features = self.features
        if (
            not isinstance(features, np.ndarray)
            or features.shape != self._shape
            or features.dtype.kind != "f"
        ):
            raise InputError(f"{label}: the embedding's features must be floats of shape {list(self._shape)}")
        with np.errstate(over="ignore"):
            features = features.astype(FLOAT32)
        if not np.isfinite(features).all():
            raise InputError(f"{label}: the embedding's features hold NaN or infinity as float32")
        return features, self._expansion
