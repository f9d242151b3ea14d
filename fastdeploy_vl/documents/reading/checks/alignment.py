"""Aligns the model's elements with a PDF's visible words: what differs slightly, and what the reply lacks."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from rapidfuzz import fuzz
from rapidfuzz.distance import Indel, Levenshtein

from fastdeploy_vl.core.elements import FORMULA, PICTURE, Element
from fastdeploy_vl.documents.sources.printed import Word

_IDEOGRAPH = "\u2e80-\u9fff\uf900-\ufaff"
_LETTER = rf"(?:[^\W_{_IDEOGRAPH}]|[\u0300-\u036f])"
_TOKEN = re.compile(rf"[{_IDEOGRAPH}](?<=\w)|{_LETTER}+(?:(?<=\d)[.,](?=\d){_LETTER}+)*")
# Math is one token that matches nothing. Tags, entities and link targets are none.
_MODEL_TOKEN = re.compile(
    r"(?P<math>\$\$[^$]+\$\$|\$(?=[^$\n]{0,400}[\\^_={])[^$\n]{1,400}\$(?!\d)|\\\((?:(?!\\[()]).)+\\\))"
    rf"|(?P<markup></?[a-z]+(?: [a-z]+=[^<>]{{1,80}})?/?>|&#?\w{{1,8}};|\]\([^()\s]*\)|(?m:^```\w+))"
    rf"|{_TOKEN.pattern}"
)
_MATH = "\0"
_MOST_JOINED = 3  # tokens that may be one on the other side


class Token(NamedTuple):
    key: str
    start: int  # in the element's text, or in the word's
    end: int
    word: int = -1  # its word's index, for the PDF's


class Difference(NamedTuple):
    """The model wrote the tokens `read` where the PDF has `drawn`. Without any, `offset` is their place."""

    read: Sequence[Token]
    drawn: Sequence[Token]
    offset: int = 0
    anchored: bool = False  # between words that agree


@dataclass
class Aligned:
    """Of one element."""

    agreed: list[Token] = field(default_factory=list)  # the PDF's
    slight: list[Difference] = field(default_factory=list)
    lacking: list[Difference] = field(default_factory=list)
    surplus: int = 0  # tokens of the model's that the PDF lacks there

    @property
    def lack(self) -> int:
        return sum(len(difference.drawn) for difference in self.lacking)


class Alignment:
    def __init__(self, elements: Sequence[Element], words: Sequence[Word]) -> None:
        self.words, self.each = words, [Aligned() for _ in elements]
        self.doubted_fonts: set[str] = set()
        owners, drawn = _owners(elements, words), defaultdict[int, list[Token]](list)
        for index, word in enumerate(words):
            drawn[owners[index]] += (Token(_key(t[0]), *t.span(), index) for t in _TOKEN.finditer(word.text))
        rest = [
            list(self._differences(_tokens(element), drawn[index], aligned))
            if element.category not in (FORMULA, PICTURE)
            else []
            for index, (element, aligned) in enumerate(zip(elements, self.each, strict=True))
        ]
        # A word that stands elsewhere in the reply, or is spaced otherwise, is not missing.
        self._spare = Counter(token.key for own in rest for difference in own for token in difference.read)
        self._spare.update(
            token.key for each in elements if each.category == FORMULA for token in _tokens(each)
        )
        self._spare_text = _letters(
            [token for own in rest for difference in own for token in difference.read]
        )
        self._unmatched = {token.key for own in rest for difference in own for token in difference.drawn}
        self._contradicted = Counter[str]()  # by font, the tokens that the model read as something else
        for aligned, own in zip(self.each, rest, strict=True):
            for difference in own:
                self._sort(difference, aligned)
        self._judge_fonts()
        self.unplaced = self._missing(drawn[-1])  # those in no element's box

    def trusts(self, words: Sequence[Word]) -> bool:
        """Whether the model has read enough of the page alike to vouch for these, which it has not read."""
        agreed = sum(len(aligned.agreed) for aligned in self.each)
        sound = all(word.font not in self.doubted_fonts for word in words)
        return (
            bool(words)
            and sound
            and agreed >= max(3, min(5, len(self.words) / 3), 2 * self._contradicted.total())
        )

    def _differences(self, read: list[Token], drawn: list[Token], aligned: Aligned) -> Iterator[Difference]:
        i = j = 0
        for block in Indel.opcodes([t.key for t in read], [t.key for t in drawn]).as_matching_blocks():
            if block.a > i or block.b > j:
                yield Difference(
                    read[i : block.a],
                    drawn[j : block.b],
                    read[i - 1].end if i else 0,
                    i > 0 and block.size > 0,
                )
            aligned.agreed += drawn[block.b : block.b + block.size]
            i, j = block.a + block.size, block.b + block.size

    def _sort(self, difference: Difference, aligned: Aligned) -> None:
        """Takes the slight differences from both ends. What is left is lacking, or surplus."""
        read, drawn, offset = list(difference.read), list(difference.drawn), difference.offset
        for end in (0, -1):
            while pair := self._slight_pair(read, drawn, end):
                if len(pair.read) == 1 or _letters(pair.read) != _letters(pair.drawn) or self._is_split(pair):
                    aligned.slight.append(pair)
                offset = offset if end else pair.read[-1].end
                for tokens, count in ((read, len(pair.read)), (drawn, len(pair.drawn))):
                    del tokens[slice(-count, None) if end else slice(count)]
        if any(token.key == _MATH for token in read):  # which spells its words otherwise
            drawn = [token for token in drawn if len(token.key) > 3] if len(drawn) > 12 * len(read) else []
        missing = self._missing(drawn)
        aligned.surplus += sum(token.key not in self._unmatched and token.key != _MATH for token in read)
        self._contradicted.update(self.words[token.word].font for token in missing[: len(read)])
        if len(missing) > len(read) or (missing and len(read) > 1):
            aligned.lacking.append(
                Difference(read, missing, offset, difference.anchored and missing == drawn)
            )

    def _is_split(self, pair: Difference) -> bool:
        """Whether the model has put a space after a large initial, or among capitals."""
        first, *rest = pair.read
        split = (
            len(rest) == 1
            and rest[0].start > first.end
            and len(rest[0].key) > 1
            and _letters(pair.read).isalpha()
        )
        return split and (first.key.isupper() and (len(first.key) == 1 or rest[0].key.isupper()))

    def _slight_pair(self, read: list[Token], drawn: list[Token], end: int) -> Difference | None:
        def outer(tokens: list[Token], count: int) -> list[Token]:
            return tokens[-count:] if end else tokens[:count]

        counts = [
            (1, 1),
            *((1, n) for n in range(2, _MOST_JOINED + 1)),
            *((n, 1) for n in range(2, _MOST_JOINED + 1)),
        ]
        pairs = [
            Difference(outer(read, a), outer(drawn, b))
            for a, b in counts
            if a <= len(read) and b <= len(drawn)
        ]
        costs = [Levenshtein.distance(_letters(pair.read), _letters(pair.drawn)) for pair in pairs]
        if not pairs:
            return None
        cost, pair = min(zip(costs, pairs, strict=True), key=lambda both: both[0])
        longest = max(len(_letters(pair.read)), len(_letters(pair.drawn)))
        most = round(0.3 * longest) or int(len(read) == len(drawn) == 1)
        # One that the other side has elsewhere is out of order, as a table's cell may be, and not misread.
        moved = cost and pair.read[0].key in self._unmatched and self._spare[pair.drawn[0].key]
        return pair if cost <= most and not moved and all(token.key != _MATH for token in pair.read) else None

    def _missing(self, drawn: Sequence[Token]) -> list[Token]:
        missing = []
        for token in drawn:
            if self._spare[token.key] > 0:
                self._spare[token.key] -= 1
            elif self.words[token.word].font not in self.doubted_fonts and not (
                len(token.key) > 3 and token.key in self._spare_text
            ):
                missing.append(token)
        return missing

    def _judge_fonts(self) -> None:
        """A font is doubted if the model reads much of it otherwise, or one of its characters always."""
        agreed, seen, swaps = Counter[str](), set[tuple[str, str]](), Counter[tuple[str, str, str]]()
        for aligned in self.each:
            for token in aligned.agreed:
                agreed[font := self.words[token.word].font] += 1
                seen.update((font, character) for character in token.key)
            for read, drawn, *_ in aligned.slight:
                ours, theirs, font = _letters(read), _letters(drawn), self.words[drawn[0].word].font
                self._contradicted[font] += ours != theirs
                swaps.update(
                    {
                        (font, theirs[edit.dest_pos], ours[edit.src_pos])
                        for edit in Levenshtein.editops(ours, theirs)
                        if edit.tag == "replace"
                    }
                )
        self.doubted_fonts = {
            font for font, count in self._contradicted.items() if count > 3 + 0.2 * agreed[font]
        }
        self.doubted_fonts |= {
            font
            for (font, drawn, _), count in swaps.items()
            if count > (3 if (font, drawn) in seen else 1)
            and ((font, drawn) not in seen or count > 0.03 * agreed[font])
        }
        for aligned in self.each:
            for found in (aligned.slight, aligned.lacking):
                found[:] = [
                    each for each in found if self.words[each.drawn[0].word].font not in self.doubted_fonts
                ]


def _key(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _letters(tokens: Sequence[Token]) -> str:
    return "".join(token.key for token in tokens)


def _tokens(element: Element) -> list[Token]:
    found = (token for token in _MODEL_TOKEN.finditer(element.text) if not token["markup"])
    return [Token(_MATH if token["math"] else _key(token[0]), *token.span()) for token in found]


def plain_letters(element: Element) -> str:
    """Its letters and digits, without markup."""
    return "".join(element.text[token.start : token.end] for token in _tokens(element)).lower()


def latin_width(element: Element) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in plain_letters(element))


def repeats(letters: str, known: str) -> bool:
    """Whether they stand in `known`, or nearly so."""
    least = 100 if len(letters) < 20 else 92
    return 0 < len(letters) <= 1.2 * len(known) and fuzz.partial_ratio(letters[:300], known) >= least


def words_of(tokens: Sequence[Token], words: Sequence[Word]) -> list[Word]:
    return [words[index] for index in dict.fromkeys(token.word for token in tokens)]


def _owners(elements: Sequence[Element], words: Sequence[Word]) -> list[int]:
    """For each word, the element that it lies deepest in, or nearly in; else -1. Text wins over a picture."""
    boxes = np.array([word.box for word in words]).reshape(-1, 4)
    middles, slack = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).min(1, initial=40)
    owners, best = np.full(len(words), -1), np.full(len(words), np.inf)
    for index, element in enumerate(elements):
        if box := element.box:
            distance = np.maximum(box[:2] - middles, middles - box[2:]).max(1, initial=0)
            cost = (
                distance + 1e3 * (element.category == PICTURE) + 1e-9 * (box[2] - box[0]) * (box[3] - box[1])
            )
            better = (distance <= 0.6 * slack) & (cost < best)
            owners[better], best[better] = index, cost[better]
    return [int(owner) for owner in owners]
