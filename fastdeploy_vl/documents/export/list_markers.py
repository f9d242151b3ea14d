"""Reads the marker that begins a list item."""

import re
from dataclasses import dataclass

_MARKDOWN_MARKER = re.compile(r"(?:(?P<bullet>[-*+])|(?P<number>\d{1,9})(?P<delimiter>[.)])) (?=\S)")
# Markdown knows only bullets and numbers, so any other printed marker follows a bullet.
_PRINTED_MARKER = re.compile(r"(?P<opening>\(?)(?P<label>\d{1,3}|[a-zA-Z]|[ivx]+|[IVX]+)\\?[.)] ")
_CHECKBOX = re.compile(r"\[[ xX]\] ")
_ROMAN_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_ROMAN_VALUES = {"x" * (value // 10) + _ROMAN_UNITS[value % 10]: value for value in range(1, 40)}


@dataclass(frozen=True)
class Marker:
    """A list item's marker."""

    symbol: str  # Markdown begins another list where this bullet or delimiter changes.
    width: int  # A nested item is indented by this many characters more.
    # This is its value in each way of counting that it fits. "i" is the ninth letter and the first numeral.
    values: dict[str, int]
    can_interrupt: bool  # Markdown lets only a bullet or the number 1 begin a list right below a text.
    is_checkbox: bool = False

    def follows(self, previous: "Marker") -> bool:
        """Tells whether this marker counts on from another."""
        return any(previous.values.get(kind) == value - 1 for kind, value in self.values.items())

    def is_like(self, other: "Marker") -> bool:
        """Tells whether both are bullets, or both count in the same way."""
        if not self.values and not other.values:
            return True
        return not self.values.keys().isdisjoint(other.values)

    @property
    def is_first(self) -> bool:
        return 1 in self.values.values()


def read_marker(text: str) -> Marker | None:
    """Returns the marker of a text that Markdown takes for a list item."""
    marker = _MARKDOWN_MARKER.match(text)
    if marker is None:
        return None
    if marker["number"]:
        number = int(marker["number"])
        delimiter = marker["delimiter"]
        return Marker(delimiter, marker.end(), {f"1{delimiter}": number}, can_interrupt=number == 1)
    printed = _PRINTED_MARKER.match(text, marker.end())
    values = _values(printed["opening"], printed["label"]) if printed else {}
    is_checkbox = bool(_CHECKBOX.match(text, marker.end()))
    return Marker(marker["bullet"], marker.end(), values, can_interrupt=True, is_checkbox=is_checkbox)


def _values(opening: str, label: str) -> dict[str, int]:
    """Names each way of counting by its first marker."""
    if label.isdecimal():
        return {f"{opening}1": int(label)}
    values = {}
    if len(label) == 1:
        first_letter = "A" if label.isupper() else "a"
        values[opening + first_letter] = ord(label) - ord(first_letter) + 1
    if label.lower() in _ROMAN_VALUES:
        first_numeral = "I" if label.isupper() else "i"
        values[opening + first_numeral] = _ROMAN_VALUES[label.lower()]
    return values
