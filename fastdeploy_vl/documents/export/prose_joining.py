"""Decides whether a paragraph goes on across a page break, and joins its halves."""

import re

from fastdeploy_vl.documents.structure.markup import LINK_END, RAISED_OR_LOWERED_MARK, without_markup
from fastdeploy_vl.documents.structure.spelling import LETTER, Spelling

# A line with fewer words and no full stop may be a label or part of an address, and no sentence.
_MIN_SENTENCE_WORDS = 12
# This is the same limit for scripts that put no spaces between words.
_MIN_SENTENCE_CHARACTERS = 20

# These start a heading, a table row, code and a formula, none of which goes on as prose.
_NON_PROSE_STARTS = ("#", "|", "```", "$$")
_BULLET = r"[-*+•] "
_ENUMERATOR = r"\(?\w{1,3}[.)] "  # Examples are "1. " and "(a) ".
_MARKED_LINE = re.compile("|".join([*map(re.escape, _NON_PROSE_STARTS), "<", _BULLET, _ENUMERATOR]))
_WEB_OR_MAIL_ADDRESS = re.compile(r"\S*(://|@|www\.)")
_LABELLED_NUMBER = re.compile(r"[^:]{1,30}: .{0,40}\d\S*")  # An example is "Total due: 120.00".

_UNSPACED_SCRIPT = re.compile(
    r"[\u0e00-\u0eff"  # Thai and Lao
    r"\u3000-\u30ff"  # CJK punctuation and kana
    r"\u3400-\u9fff"  # CJK ideographs
    r"\uff00-\uffef]"  # Full-width and half-width forms
)
_CJK_COMMAS = "\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}"
_MID_SENTENCE_PUNCTUATION = ",;)%\N{EN DASH}\N{EM DASH}"
_ALWAYS_HYPHENATED_PREFIXES = ("self", "well", "half", "quasi")
_SENTENCE_END = re.compile(r"[.!?:\u3002\uff01\uff1f\uff1a]")
_LETTERS = re.compile(f"{LETTER}+")
_LAST_HYPHEN = re.compile(rf"-[*`~]*(?:{LINK_END}[*~]*)?\Z")
_RAISED_OR_LOWERED_MARK = re.compile(RAISED_OR_LOWERED_MARK)
_INLINE_MATH = re.compile(r"(?<!\\)\$[^$\s][^$\n]*(?<![\s\\])\$(?!\d)")
# Emphasis, code and struck text that a page break divides close on one page and open again on the next.
_DELIMITERS = "*`~"


def join_prose(first: str, second: str, spelling: Spelling, *, in_list: bool) -> tuple[str, str] | None:
    """Returns both halves, changed so that they can be concatenated, or None if they are two paragraphs.

    `first` ends a page, and is a list item if `in_list` is set. `second` starts the next page.
    The sentence must be plainly unfinished, since merging two paragraphs is worse than splitting one.
    """
    if not _are_both_prose(first.rpartition("\n")[2], second, in_list):
        return None
    first_words = _words_of(first)
    second_words = _words_of(second)
    if not first_words or not second_words:
        return None

    ends_with_hyphen = first_words.endswith("-") and first_words[-2:-1].isalpha()
    if ends_with_hyphen and second_words[0].isalpha():
        if not _hyphen_belongs_to_word(first_words, second_words, spelling):
            first = _without_last_hyphen(first)
        return _without_gap(first, second)

    last_line = first_words.rpartition("\n")[2]
    if _UNSPACED_SCRIPT.match(last_line[-1]):
        return _without_gap(first, second) if _unspaced_sentence_goes_on(last_line) else None
    if _sentence_goes_on(first_words, last_line, second_words):
        return first, " " + second
    return None


def ends_mid_sentence(first: str, second: str) -> bool:
    """Tells whether two texts side by side are running prose, and not labels, values or lists of words."""
    if not _SENTENCE_END.search(second):
        return False
    first_words = _words_of(first)
    if _UNSPACED_SCRIPT.match(first_words[-1:]):
        return len(first_words) >= _MIN_SENTENCE_CHARACTERS
    return len(first_words.split()) >= _MIN_SENTENCE_WORDS and _words_of(second)[:1].islower()


def _words_of(markdown: str) -> str:
    """Returns a text without markup. A formula becomes a digit, which neither ends nor begins a sentence."""
    without_marks = _RAISED_OR_LOWERED_MARK.sub("", markdown)
    return without_markup(_INLINE_MATH.sub("0", without_marks)).strip()


def _without_last_hyphen(first: str) -> str:
    """Removes the hyphen that ends a text's words, before any markup that closes there."""
    hyphen = _LAST_HYPHEN.search(first)
    return first[: hyphen.start()] + first[hyphen.start() + 1 :] if hyphen else first


def _without_gap(first: str, second: str) -> tuple[str, str]:
    """Merges markup that closes and opens again, since `**a****b**` would show its asterisks."""
    closing = first[len(first.rstrip(_DELIMITERS)) :]
    opening = second[: len(second) - len(second.lstrip(_DELIMITERS))]
    if closing == opening[::-1]:
        return first.removesuffix(closing), second.removeprefix(opening)
    return first, second


def _are_both_prose(last_line: str, second: str, in_list: bool) -> bool:
    """Tells whether neither side of a break is a heading, a table, code or the like."""
    if not last_line or not second:
        return False
    if _MARKED_LINE.match(second) or _WEB_OR_MAIL_ADDRESS.match(second):
        return False
    if last_line.startswith(_NON_PROSE_STARTS):
        return False
    if _MARKED_LINE.match(last_line):
        # Outside a list, a numbered line may be a heading. Only a lower-case start shows that it goes on.
        return in_list or second[0].islower()
    return True


def _hyphen_belongs_to_word(first: str, second: str, spelling: Spelling) -> bool:
    """Tells a compound such as "well-known" from a word that was only hyphenated at the end of the line."""
    start = _LETTERS.findall(first.split()[-1])[-1]
    end = _LETTERS.findall(second.split()[0])[0]
    has_hyphen = spelling.has_hyphen(start, end)
    if has_hyphen is not None:
        return has_hyphen

    # The document's spelling does not settle it, so only these two texts are left to go by.
    if not second[0].islower():
        return True
    word_start = first.split()[-1]
    word_end = re.split(r"\W", second, maxsplit=1)[0]
    compound = (word_start + word_end).lower()
    occurs_elsewhere = compound in f"{first} {second}".lower()
    prefix = compound.partition("-")[0]
    return occurs_elsewhere or prefix in _ALWAYS_HYPHENATED_PREFIXES


def _unspaced_sentence_goes_on(last_line: str) -> bool:
    last_character = last_line[-1]
    is_unfinished = last_character.isalpha() or last_character in _CJK_COMMAS
    return is_unfinished and len(last_line) >= _MIN_SENTENCE_CHARACTERS


def _sentence_goes_on(first: str, last_line: str, second: str) -> bool:
    """Tells whether `second` continues the sentence that `first` leaves open in its `last_line`."""
    last_character = last_line[-1]
    is_unfinished = last_character.isalnum() or last_character in _MID_SENTENCE_PUNCTUATION
    if not is_unfinished or _LABELLED_NUMBER.fullmatch(last_line):
        return False
    if second.split()[0].islower():
        return True

    # A capital or a digit may start a new paragraph, so the first half must give more evidence.
    last_paragraph = first.rpartition("\n\n")[2]
    words = last_paragraph.split()
    if len(words) < _MIN_SENTENCE_WORDS or not second[0].isalnum():
        return False
    ends_with_common_word = words[-1].isalpha() and not words[-1][0].isupper()
    return last_character == "," or ends_with_common_word
