"""Matches the tensors that a LoRA adapter changes with those of a family's checkpoint.

The two may name a tensor differently, so names are compared by their levels: the parts between the dots.
"""

import hashlib
import os
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from fastdeploy_vl.checkpoint.adapter import Change, open_adapter
from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.models.family import Family

# transformers adds, drops or moves these levels of a name between releases, and when it loads a model.
_WRAPPERS = frozenset({"model", "language", "language_model", "text_model", "vision_model"})
_RENAMED = {"mlp_AR": "projector"}  # These are two names of PaddleOCR-VL's projector.


class TensorNames:
    """Finds the stored tensor that an adapter's name stands for."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.tensors = dict(family.checkpoint.tensors)
        # A tied LM head is not stored, since it is the embedding table. This is then (head, table), by name.
        self.tied: tuple[str, str] | None = None
        table = f"{family.decoder.prefix}.embed_tokens"
        if family.decoder.head == table and f"{table}.weight" in self.tensors:
            self.tied = ("lm_head.weight", f"{table}.weight")
            self.tensors["lm_head.weight"] = replace(self.tensors[f"{table}.weight"], name="lm_head.weight")
        self._by_bare_name: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in self.tensors:
            self._by_bare_name[self._bare_name(name)].append(name)

    def placed(self, changes: Mapping[str, Change]) -> dict[str, Change]:
        """Returns the changes under the checkpoint's names instead of the adapter's.

        Rejects a change whose shape does not fit its tensor, and two changes to one tensor.
        """
        placed: dict[str, Change] = {}
        for name, change in changes.items():
            if self._is_left_out(name):
                continue
            target = self._find(name)
            if target in placed:
                raise CheckpointError(f"the adapter changes {target} under two names, one of them {name}")
            placed[target] = change
            for tensor, shape in _expected_shapes(self.tensors[target], change):
                if tensor.shape != shape:
                    raise CheckpointError(
                        f"the adapter's {tensor.name} has shape {list(tensor.shape)}, but {target} and "
                        f"adapter_config.json imply {list(shape)}"
                    )
        return placed

    def _bare_name(self, name: str) -> tuple[str, ...]:
        """Returns the levels of a name that are the same in every release of transformers."""
        levels = self.family.canonical_name(name).split(".")
        return tuple(_RENAMED.get(level, level) for level in levels if level not in _WRAPPERS)

    def _is_left_out(self, name: str) -> bool:
        """Tells whether a tensor is absent because it never runs. A converted folder lacks those."""
        bare_name = self._bare_name(name)
        if self._by_bare_name[bare_name]:
            return False
        # A prefix ends with a dot, so its last level is empty.
        unused = [self._bare_name(prefix)[:-1] for prefix in self.family.unused]
        return any(bare_name[: len(prefix)] == prefix for prefix in unused)

    def _find(self, name: str) -> str:
        found = [name] if name in self.tensors else self._by_bare_name[self._bare_name(name)]
        if not found:
            raise CheckpointError(
                f"the adapter changes {name}, which the checkpoint lacks: was it trained on this model?"
            )
        if len(found) > 1:
            raise CheckpointError(f"the adapter's {name} could be any of {', '.join(found)}")
        return found[0]


def _expected_shapes(base: StoredTensor, change: Change) -> Iterator[tuple[StoredTensor, tuple[int, ...]]]:
    """Yields each of a change's tensors, with the shape that it must have to fit `base`."""
    if change.replacement:
        yield change.replacement, base.shape
    if change.up and not change.down:
        yield change.up, base.shape
    if change.up and change.down:
        if len(base.shape) < 2:
            raise CheckpointError(f"the adapter has low-rank factors for {base.name}, which is no matrix")
        outputs, inputs, *kernel = base.shape[::-1] if change.embedding else base.shape
        ones = [1] * len(kernel)
        yield change.down, (change.rank, inputs, *kernel)
        yield change.up, (outputs, change.rank, *ones)
        if change.magnitude:
            magnitude_shape = (1, outputs, *ones) if kernel else (outputs,)
            yield change.magnitude, magnitude_shape


def low_rank_changes(
    family: Family, adapter: str | os.PathLike[str], matrices: Collection[str], model: str
) -> dict[str, Change]:
    """Returns the low-rank factors of an adapter that is to run unmerged, by the names in `matrices`.

    `matrices` names the loaded weights that can take such factors. `model` is only for error messages.
    """
    names = TensorNames(family)
    loaded_names = {tensor.name: name for name, tensor in family.tensors().items()}
    if names.tied:
        head, table = names.tied
        loaded_names[head] = table

    changes: dict[str, Change] = {}
    for stored_name, change in names.placed(open_adapter(adapter)).items():
        if stored_name not in loaded_names:  # A tower's pooling head, for example, never runs.
            continue
        loaded_name = loaded_names[stored_name]
        unsupported = _unsupported_part(change, names.tensors[stored_name], is_matrix=loaded_name in matrices)
        if unsupported:
            command = shlex.join(["fastdeploy-vl", "convert", model, "merged", "--lora", os.fspath(adapter)])
            is_quantized = any(tensor.bits for tensor in names.tensors.values())
            original = " (name the model's unquantized original)" if is_quantized else ""
            raise CheckpointError(
                f"the adapter {adapter} has {unsupported} for {stored_name}, "
                f"which cannot be applied at run time; merge it{original}: {command}"
            )
        if change.down:
            changes[loaded_name] = change
    return changes


def _unsupported_part(change: Change, base: StoredTensor, *, is_matrix: bool) -> str | None:
    """Names the part of a change that cannot be applied at run time, if there is one."""
    if change.magnitude:
        return "DoRA's magnitudes"
    # PEFT also saves an LM head or an embedding table that it has not changed, which does no harm.
    if change.replacement and (base.bits or not np.array_equal(change.replacement.read(), base.read())):
        return "a saved module (modules_to_save, or a trained bias)"
    if change.up and not change.down:
        return "a bias (lora_bias)"
    if change.down and (change.embedding or not is_matrix):
        return "an embedding's factors"
    return None


def digest_of(changes: Mapping[str, Change]) -> str:
    """Returns a SHA-256 of all the changes' values, or an empty string if there are no changes."""
    if not changes:
        return ""
    digest = hashlib.sha256()
    for name, change in sorted(changes.items()):
        tensors = change.replacement, change.down, change.up, change.magnitude
        layouts = [(tensor.shape, tensor.type_name) if tensor else None for tensor in tensors]
        digest.update(repr((name, change.scale, layouts)).encode())
        for tensor in filter(None, tensors):
            digest.update(np.ascontiguousarray(tensor.read()).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
