"""Which model a request means."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.protocol.errors import ApiError


@dataclass(frozen=True)
class ServedNames:
    base: Sequence[str]  # none, where only an adapter is served
    adapters: Sequence[str] = ()
    any_name: bool = False  # means the base; never with adapters, whose names could be mistyped

    def __post_init__(self) -> None:
        if both := sorted({*self.base} & {*self.adapters}):
            raise InputError(f"the adapter {both[0]} needs a name other than the model's")

    @property
    def all(self) -> list[str]:
        return [*self.base, *self.adapters]

    def resolve(self, model: str | None, lora_path: str | None = None) -> tuple[str, str | None]:
        """The name for the reply, and the adapter's if it is one. SGLang's clients send `base:adapter`."""
        asked, among = lora_path or model or "", self.adapters if lora_path else self.all
        base, _, adapter = asked.rpartition(":")
        if asked not in among and adapter in self.adapters and base in self.base:
            asked = adapter
        if asked in among:
            return asked, asked if asked in self.adapters else None
        if self.base and (not asked or (self.any_name and not self.adapters and not lora_path)):
            return self.base[0], None
        complaint = f"there is no model {brief(asked)}; this server has {', '.join(self.all)}"
        raise ApiError(404, complaint, "model_not_found", "model")
