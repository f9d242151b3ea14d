"""Finds the model or the adapter that a request means."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.protocol.errors import ApiError


@dataclass(frozen=True)
class ServedNames:
    """The names under which a server offers its base model and its adapters."""

    base: Sequence[str]  # This is empty if only an adapter is served.
    adapters: Sequence[str] = ()
    # Any name then means the base model, but never beside adapters, whose names could be mistyped.
    any_name: bool = False

    def __post_init__(self) -> None:
        clashes = sorted(set(self.base) & set(self.adapters))
        if clashes:
            raise InputError(f"the adapter {clashes[0]} needs a name other than the model's")

    @property
    def all(self) -> list[str]:
        return [*self.base, *self.adapters]

    def resolve(self, model: str | None, lora_path: str | None = None) -> tuple[str, str | None]:
        """Returns the model's name for the reply, and the adapter's name or None for the base model."""
        asked = lora_path or model or ""
        candidates = self.adapters if lora_path else self.all
        base, _, adapter = asked.rpartition(":")  # SGLang's clients send `base:adapter`.
        if asked not in candidates and adapter in self.adapters and base in self.base:
            asked = adapter

        if asked in self.adapters:
            return asked, asked
        if asked in candidates:
            return asked, None
        accepts_any_name = self.any_name and not self.adapters and not lora_path
        if self.base and (not asked or accepts_any_name):
            return self.base[0], None
        message = f"there is no model {brief(asked)}; this server has {', '.join(self.all)}"
        raise ApiError(404, message, "model_not_found", "model")
