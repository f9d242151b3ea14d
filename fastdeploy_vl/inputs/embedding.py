"""Holds an image that has been encoded ahead of time. Users' pickles name this module and these classes."""

import base64
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.files import write_atomically
from fastdeploy_vl.core.validation import user_path

FILE_VERSION = 1
_MAX_TOKENS = 1 << 20  # A file with a longer expansion is rejected.
_AMONG_MANY = "among_many."  # This prefix names the tensors of an image's second form.


@dataclass(frozen=True, eq=False)
class Expansion:
    """The tokens that an image's placeholder becomes."""

    token_ids: list[int]
    rows: Array  # These are the indices of the tokens that take features.
    positions: Array | None  # 3D RoPE has [3, tokens], counted from the first token's position.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Expansion):
            return False
        pairs = zip(vars(self).values(), vars(other).values(), strict=False)
        return all(np.array_equal(own, theirs) for own, theirs in pairs)


@dataclass(frozen=True, eq=False)
class ImageEmbedding:
    """Stands in for an image, with any predictor of the same model. `Predictor.encode_images` makes it.

    Some models process an image differently in a prompt that has many images. For those it holds two forms,
    each with its own features and tokens: one for the image alone, and one for the image among many.
    """

    features: Array = field(repr=False)  # float32 [rows, hidden]
    _expansion: Expansion = field(repr=False)
    _shape: tuple[int, ...]  # `features` had this shape when they were made.
    _encoder: bytes = field(repr=False)  # This names the weights that made it.
    _among_many: "ImageEmbedding | None" = field(default=None, repr=False)  # See `Processor.many_images`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle. Those of version 1 have another name for the last field."""
        for name, value in state.items():
            current_name = name.replace("_crowded", "_among_many")
            vars(self)[current_name] = value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy:
            return np.array(self.features, dtype)
        return np.asarray(self.features, dtype)

    @classmethod
    def of(cls, forms: Sequence[tuple[Array, Expansion]], encoder: bytes) -> "ImageEmbedding":
        """Makes one from each form's features and expansion. The form for the image alone comes first."""
        features, expansion = forms[0]
        among_many = cls.of(forms[1:], encoder) if len(forms) > 1 else None
        return cls(features, expansion, features.shape, encoder, among_many)

    def form(self, is_own_encoder: Callable[[bytes], bool], *, many: bool) -> tuple[Array, Expansion]:
        """Returns its features and expansion, alone or among `many` images."""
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
        """Returns it as a safetensors file, which docs/api.md describes."""
        tensors = {
            "format_version": np.array([FILE_VERSION]),
            "encoder": np.frombuffer(self._encoder, np.uint8),
        }
        tensors |= self._tensors(prefix="")
        if self._among_many is not None:
            tensors |= self._among_many._tensors(prefix=_AMONG_MANY)  # noqa: SLF001
        data: bytes = safetensors.numpy.save(tensors)
        return data

    def _tensors(self, prefix: str) -> dict[str, Array]:
        """Returns the features and the expansion of this form alone, under their names in a file."""
        tensors = {f"{prefix}features": np.ascontiguousarray(self.features, FLOAT32)}
        for name, values in vars(self._expansion).items():
            if values is not None:
                tensors[prefix + name] = np.array(values, np.int32)
        return tensors

    @classmethod
    def from_bytes(cls, data: bytes) -> "ImageEmbedding":
        """Reads a safetensors file. Nothing in it is run, and a model checks the contents when given them."""
        try:
            tensors = safetensors.numpy.load(data)
            version = tensors["format_version"].item()
            encoder = tensors["encoder"].tobytes()
            forms = _stored_forms(tensors) if version == FILE_VERSION else []
        except Exception:  # The library has errors of its own, and others for the types that NumPy lacks.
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
            write_atomically(user_path("path", path), self.to_bytes())
        except OSError as error:
            raise FastDeployVLError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ImageEmbedding":
        try:
            return cls.from_bytes(user_path("path", path).read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None


def _stored_forms(tensors: dict[str, Array]) -> list[tuple[Array, Expansion]]:
    forms = [_stored_form(tensors, prefix="")]
    if f"{_AMONG_MANY}features" in tensors:
        forms.append(_stored_form(tensors, prefix=_AMONG_MANY))
    return forms


def _stored_form(tensors: dict[str, Array], prefix: str) -> tuple[Array, Expansion]:
    ids = tensors.get(f"{prefix}token_ids")
    rows = tensors.get(f"{prefix}rows")
    positions = tensors.get(f"{prefix}positions")
    if ids is None or rows is None or ids.ndim != 1 or len(ids) > _MAX_TOKENS:
        raise ValueError
    for array in (ids, rows, positions):
        if array is not None and array.dtype != np.int32:
            raise ValueError
    return tensors[f"{prefix}features"], Expansion(ids.tolist(), rows, positions)


class Base64Embedding(NamedTuple):
    """An embedding's file as a request carries it, not yet decoded."""

    text: str

    def decoded(self) -> ImageEmbedding:
        try:
            data = base64.b64decode("".join(self.text.split()), validate=True)
        except ValueError:
            raise InputError("image_embeds is not base64") from None
        return ImageEmbedding.from_bytes(data)


def are_features(source: object) -> bool:
    """Tells whether an image is given as an embedding or as an array of floats.

    An array of integers does not count: it is taken for pixels that should have been a PIL image.
    """
    if isinstance(source, ImageEmbedding | Base64Embedding):
        return True
    if isinstance(source, Mapping):
        source = source.get("image_embeds")
    if not hasattr(source, "__array__"):
        return False
    dtype_name = str(getattr(source, "dtype", ""))
    return "float" in dtype_name.lower()
