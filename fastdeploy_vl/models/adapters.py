"""Where an adapter's changes go in a family's checkpoint."""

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

# Levels of nesting that transformers adds, drops or moves between releases and when it loads a model.
_WRAPPERS = frozenset({"model", "language", "language_model", "text_model", "vision_model"})
_RENAMED = {"mlp_AR": "projector"}


class TensorNames:
    """Finds the stored tensor that an adapter's name stands for."""

    def __init__(self, family: Family) -> None:
        self.family, self.tensors = family, dict(family.checkpoint.tensors)
        self.tied: tuple[str, str] | None = None  # the head, which is not stored, and the embedding table
        table = f"{family.decoder.prefix}.embed_tokens"
        if family.decoder.head == table and f"{table}.weight" in self.tensors:
            self.tied = ("lm_head.weight", f"{table}.weight")
            self.tensors["lm_head.weight"] = replace(self.tensors[f"{table}.weight"], name="lm_head.weight")
        self._by_bare_name: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in self.tensors:
            self._by_bare_name[self._bare_name(name)].append(name)

    def placed(self, changes: Mapping[str, Change]) -> dict[str, Change]:
        """By the names of `tensors`. Raises unless each has a place of its own, and fits it."""
        placed: dict[str, Change] = {}
        for name, change in changes.items():
            if self._is_left_out(name):
                continue
            if (target := self._find(name)) in placed:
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
        levels = self.family.canonical_name(name).split(".")
        return tuple(_RENAMED.get(level, level) for level in levels if level not in _WRAPPERS)

    def _is_left_out(self, name: str) -> bool:
        """A converted folder lacks the tensors that never run."""
        bare, unused = self._bare_name(name), [self._bare_name(prefix)[:-1] for prefix in self.family.unused]
        return not self._by_bare_name[bare] and any(bare[: len(prefix)] == prefix for prefix in unused)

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
            yield change.magnitude, (1, outputs, *ones) if kernel else (outputs,)


def low_rank_changes(
    family: Family, adapter: str | os.PathLike[str], matrices: Collection[str], model: str
) -> dict[str, Change]:
    """For running an adapter unmerged: its factors, by the names of `matrices`. Errors name `model`."""
    names, changes = TensorNames(family), dict[str, Change]()
    loaded = {tensor.name: name for name, tensor in family.tensors().items()}
    loaded |= dict([names.tied] if names.tied else [])
    for stored, change in names.placed(open_adapter(adapter)).items():
        if stored not in loaded:  # such as a tower's pooling head, which never runs
            continue
        if obstacle := _obstacle(change, names.tensors[stored], is_matrix=loaded[stored] in matrices):
            command = shlex.join(["fastdeploy-vl", "convert", model, "merged", "--lora", os.fspath(adapter)])
            has_words = any(tensor.bits for tensor in names.tensors.values())
            original = " (name the model's unquantized original)" if has_words else ""
            raise CheckpointError(
                f"the adapter {adapter} has {obstacle} for {stored}, which cannot be applied at run time; "
                f"merge it{original}: {command}"
            )
        if change.down:
            changes[loaded[stored]] = change
    return changes


def _obstacle(change: Change, base: StoredTensor, *, is_matrix: bool) -> str | None:
    """PEFT also saves a head or an embedding table that it has not changed."""
    if change.magnitude:
        return "DoRA's magnitudes"
    if change.replacement and (base.bits or not np.array_equal(change.replacement.read(), base.read())):
        return "a saved module (modules_to_save, or a trained bias)"
    if change.up and not change.down:
        return "a bias (lora_bias)"
    return "an embedding's factors" if change.down and (change.embedding or not is_matrix) else None


def digest_of(changes: Mapping[str, Change]) -> str:
    """Of all their values; empty if there are none."""
    digest = hashlib.sha256()
    for name, change in sorted(changes.items()):
        tensors = change.replacement, change.down, change.up, change.magnitude
        digest.update(repr((name, change.scale, [t and (t.shape, t.type_name) for t in tensors])).encode())
        for tensor in filter(None, tensors):
            digest.update(np.ascontiguousarray(tensor.read()).reshape(-1).view(np.uint8).data)
    return digest.hexdigest() if changes else ""
