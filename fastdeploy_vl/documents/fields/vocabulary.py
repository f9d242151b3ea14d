"""Loads vocabulary.yaml, which says what labels mean in each language."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum
from importlib import resources
from typing import Any, TypeAlias

import yaml

from fastdeploy_vl.documents.fields.keys import key_of

LANGUAGES = ("en", "de", "fr", "es", "it", "nl", "pt", "zh", "ja")

_PART = re.compile(r"\{(\w+)\}")


class Kind(Enum):
    """The type of a field's value."""

    TEXT = "text"
    NAME = "name"
    CODE = "code"  # An invoice's or an order's number is one.
    NUMBER = "number"
    PERCENTAGE = "percentage"
    DATE = "date"
    CURRENCY = "currency"
    IBAN = "iban"
    TAX_ID = "tax_id"
    EMAIL = "email"
    PHONE = "phone"


class Rank(IntEnum):
    """How surely a label means a concept."""

    HINT = 0  # It confirms only a value that the model gave too.
    LOOSE = 1
    SURE = 2


Meanings: TypeAlias = dict[str, dict[str, Rank]]  # For a label's key, this gives each concept's rank.


@dataclass(frozen=True)
class Lexicon:
    """The labels of some concepts."""

    meanings: Meanings
    languages: Mapping[str, set[str]]  # These are the languages that have a label's key.
    names: Mapping[str, str]  # A field with such a key for its name has this concept.

    def concept_named(self, name: str) -> str | None:
        """Gives the concept of a field's name or title."""
        key = key_of(name)
        ranks = self.meanings.get(key, {})
        return self.names.get(key) or max(ranks, key=ranks.__getitem__, default=None)


@dataclass(frozen=True)
class Vocabulary:
    """All of vocabulary.yaml."""

    labels: Lexicon
    columns: Lexicon
    kinds: Mapping[str, Kind]
    contexts: Mapping[str, frozenset[str]]  # A sentence with one of these words is about the concept.
    words: Mapping[str, frozenset[str]]


@functools.cache
def vocabulary() -> Vocabulary:
    text = resources.files(__package__).joinpath("vocabulary.yaml").read_text(encoding="utf-8")
    table = yaml.safe_load(text)
    concepts = table["concepts"]
    return Vocabulary(
        labels=_lexicon(concepts, table["parts"]),
        columns=_lexicon(table["columns"], table["parts"]),
        kinds={name: Kind(entry["kind"]) for name, entry in concepts.items()},
        contexts={name: _keys(entry["context"]) for name, entry in concepts.items() if "context" in entry},
        words={name: _keys(entries) for name, entries in table["words"].items()},
    )


def _lexicon(concepts: Mapping[str, Any], parts: Mapping[str, Any]) -> Lexicon:
    meanings: Meanings = defaultdict(dict)
    languages = defaultdict(set)
    names = {}
    for concept, entry in concepts.items():
        for name in [concept, *_split(entry.get("names", ""))]:
            names[key_of(name)] = concept
        for language in LANGUAGES:
            for pattern in _entries(entry, language):
                rank = Rank.LOOSE if pattern.startswith("~") else Rank.SURE
                for key in _expanded(pattern, parts, language):
                    meanings[key][concept] = max(rank, meanings[key].get(concept, rank))
                    languages[key].add(language)
    return Lexicon(dict(meanings), dict(languages), names)


def _expanded(pattern: str, parts: Mapping[str, Any], language: str) -> Iterator[str]:
    """Yields the key of each label that a pattern stands for."""
    choices = []
    for index, piece in enumerate(_PART.split(pattern)):
        is_part = index % 2 == 1
        if is_part:
            entries = _entries(parts[piece], language)
            choices.append([key for entry in entries for key in _expanded(entry, parts, language)])
        else:
            choices.append([key_of(piece)])
    return map("".join, itertools.product(*choices))


def _entries(by_language: Mapping[str, str], language: str) -> list[str]:
    return _split(by_language.get("all", "")) + _split(by_language.get(language, ""))


def _keys(entries: str) -> frozenset[str]:
    return frozenset(map(key_of, _split(entries)))


def _split(entries: str) -> list[str]:
    return [entry.strip() for entry in entries.split(",") if entry.strip()]
