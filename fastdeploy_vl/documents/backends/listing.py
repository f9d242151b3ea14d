"""Reads a server's description of its model at `/v1/models`."""

import json
from enum import IntEnum
from typing import Any

from fastdeploy_vl.core.validation import brief

_USUAL_CONTEXT = 4096  # This many tokens are assumed for a server that does not say.


class Evidence(IntEnum):
    """The ways in which a server tells which weights it has, from the weakest to the strongest."""

    NONE = 0
    ROOT = 1  # vLLM and FastDeploy give the folder or the hub id that they loaded.
    IDENTITY = 2  # Our servers give a digest of the weights.


class Listing:
    """A server's model cards. The route is optional, so there may be none."""

    def __init__(self, body: bytes, model: str) -> None:
        self.cards = _cards_in(body)
        self.names = [str(card["id"]) for card in self.cards]
        # A server that takes any name answers with whatever it lists.
        self._own_cards = [card for card in self.cards if card["id"] == model] or self.cards

    @property
    def is_ours(self) -> bool:
        return any("identity" in card for card in self.cards)

    @property
    def context(self) -> int:
        lengths = [card.get("max_model_len") for card in self._own_cards]
        usable = [length for length in lengths if isinstance(length, int) and length > 0]
        return min(usable, default=_USUAL_CONTEXT)

    @property
    def evidence(self) -> Evidence:
        if not self.weights():
            return Evidence.NONE
        return Evidence.IDENTITY if self.stated("identity") else Evidence.ROOT

    def weights(self) -> list[str]:
        """Gives what names the model's weights best, or nothing if the server does not tell."""
        names = [str(card.get("identity") or card.get("root") or "") for card in self._own_cards]
        return sorted(names) if all(names) else []

    def stated(self, field: str) -> str:
        """Gives a field of the model's card as text, which is empty if the server leaves the field out."""
        values = {str(card[field]).rstrip("/") for card in self._own_cards if card.get(field)}
        return ", ".join(sorted(values))


def difference(one: Listing, other: Listing) -> str | None:
    """Says how two servers' models differ, by the most telling field that both give."""
    for field in ("identity", "root", "id"):
        first = one.stated(field)
        second = other.stated(field)
        if first and second:
            return None if first == second else f"the {field} {brief(first)} against {brief(second)}"
    return None


def _cards_in(body: bytes) -> list[dict[str, Any]]:
    try:
        cards = list(json.loads(body)["data"])
    except (ValueError, LookupError, TypeError):
        return []
    if all(isinstance(card, dict) and "id" in card for card in cards):
        return cards
    return []
