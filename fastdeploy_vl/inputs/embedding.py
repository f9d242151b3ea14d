"""An image that has been encoded ahead of time. Users' pickles name this module and these classes."""

import base64
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.files import write_whole
from fastdeploy_vl.core.validation import user_path

FILE_VERSION = 1
_MAX_TOKENS = 1 << 20
_AMONG_MANY = "among_many."  # begins the names of that form's tensors


@dataclass(frozen=True, eq=False)
class Expansion:
    """The tokens that an image's placeholder becomes."""

    token_ids: list[int]
    rows: Array  # which of them take features
    positions: Array | None  # with 3D RoPE: [3, tokens], counted from the first token's position

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expansion) and all(
            map(np.array_equal, vars(self).values(), vars(other).values())
        )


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

    def form(self, is_own_encoder: Callable[[bytes], bool], *, many: bool) -> tuple[Array, Expansion]:
        """Its features and expansion, alone or among `many` images."""
        if many and self._among_many:
            return self._among_many.form(is_own_encoder, many=False)
        if not is_own_encoder(self._encoder):
            raise InputError("this embedding was made by another model, or with other weights")
        features = self.features
        if (
            not isinstance(features, np.ndarray)
            or features.shape != self._shape
            or features.dtype.kind != "f"
        ):
            raise InputError(f"the embedding's features must be floats of shape {list(self._shape)}")
        return features, self._expansion

    def to_bytes(self) -> bytes:
        """A safetensors file, which docs/api.md describes."""
        tensors = {
            "format_version": np.array([FILE_VERSION]),
            "encoder": np.frombuffer(self._encoder, np.uint8),
        }
        for prefix, form in (("", self), (_AMONG_MANY, self._among_many)):
            if form:
                layout = vars(form._expansion).items()  # noqa: SLF001
                tensors[f"{prefix}features"] = np.ascontiguousarray(form.features, FLOAT32)
                tensors |= {prefix + name: np.array(own, np.int32) for name, own in layout if own is not None}
        data: bytes = safetensors.numpy.save(tensors)
        return data

    @classmethod
    def from_bytes(cls, data: bytes) -> "ImageEmbedding":
        """Nothing in it is run. A model checks the contents when it is given them."""
        try:
            tensors = safetensors.numpy.load(data)
            version, encoder = tensors["format_version"].item(), tensors["encoder"].tobytes()
            prefixes = ["", _AMONG_MANY][: 1 + (f"{_AMONG_MANY}features" in tensors)]
            forms = [_stored_form(tensors, prefix) for prefix in prefixes if version == FILE_VERSION]
        except Exception:  # the library has errors of its own, and others for the types that NumPy lacks
            raise InputError(
                "not an embedding of ours: those are safetensors from `ImageEmbedding.save` or "
                "/v1/image_embeddings, and a pickle from torch.save is never opened"
            ) from None
        if not forms:
            raise InputError(
                f"the embedding has format version {version}, and this release reads {FILE_VERSION}"
            )
        return cls.of(forms, encoder)

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            write_whole(user_path("path", path), self.to_bytes())
        except OSError as error:
            raise FastDeployVLError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ImageEmbedding":
        try:
            return cls.from_bytes(user_path("path", path).read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None


def _stored_form(tensors: dict[str, Array], prefix: str) -> tuple[Array, Expansion]:
    ids, rows, positions = (tensors.get(prefix + name) for name in ("token_ids", "rows", "positions"))
    if ids is None or rows is None or ids.ndim != 1 or len(ids) > _MAX_TOKENS:
        raise ValueError
    if any(array is not None and array.dtype != np.int32 for array in (ids, rows, positions)):
        raise ValueError
    return tensors[f"{prefix}features"], Expansion(ids.tolist(), rows, positions)


class Base64Embedding(NamedTuple):
    text: str

    def decoded(self) -> ImageEmbedding:
        try:
            data = base64.b64decode("".join(self.text.split()), validate=True)
        except ValueError:
            raise InputError("image_embeds is not base64") from None
        return ImageEmbedding.from_bytes(data)


def are_features(source: object) -> bool:
    """An array of integers is no more than a picture in the wrong type."""
    if isinstance(source, ImageEmbedding | Base64Embedding):
        return True
    source = source.get("image_embeds") if isinstance(source, Mapping) else source
    return hasattr(source, "__array__") and "float" in str(getattr(source, "dtype", "")).lower()
