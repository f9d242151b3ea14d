"""Tells what a line of an address block is, by its wording."""

import re

from fastdeploy_vl.documents.fields.keys import is_unspaced, key_of
from fastdeploy_vl.documents.fields.text import Span
from fastdeploy_vl.documents.fields.vocabulary import vocabulary

_MAX_NAME_WORDS = 9
_MAX_NAME_LENGTH = 70
_MAX_FORM_WORDS = 3  # A legal form has at most this many words, as "S. r. l." has.

_POSTCODE = re.compile(
    r"(?<![A-Za-z\d.,/-])(?:\d{5,6}|\d{4}(?= ?[A-Z])|\d{3,5}-\d{3,4}"
    r"|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2})(?![\d/-]|[.,]\d)"
)
_STREET = re.compile(
    r"^\d{1,5}[a-zA-Z]?,? [^\W\d_]{2}|[^\W\d_]{3}\.?,? \d{1,4} ?[a-zA-Z]?(?:$|,)"
    r"|\d+(?:号|號|丁目|番地|-\d+-\d)"
)
_PART_BREAK = re.compile(r" ?[·•|●∙] ?| [-\u2013] |, ")


def has_legal_form(text: str) -> bool:
    forms = vocabulary().words["legal_forms"]
    words = text.split()
    ends = [key_of("".join(words[-count:])) for count in range(1, min(_MAX_FORM_WORDS + 1, len(words)))]
    if len(words) > 1 and words[0].isupper() and len(words[0]) > 2:
        ends.append(key_of(words[0]))  # In French it may come first.
    has_unspaced_form = any(form in text and form != text for form in forms if is_unspaced(form[0]))
    return has_unspaced_form or not forms.isdisjoint(ends)


def is_legal_form(text: str) -> bool:
    return key_of(text) in vocabulary().words["legal_forms"]


def is_address_line(text: str) -> bool:
    is_short = len(text) <= _MAX_NAME_LENGTH
    return is_short and bool(_POSTCODE.search(text) or _STREET.search(text)) and not has_legal_form(text)


def may_be_name(text: str) -> bool:
    words = text.split()
    if (
        len(words) > _MAX_NAME_WORDS
        or len(text) > _MAX_NAME_LENGTH
        or re.search(r"[@:\uff1a!?。]|www\.", text)
    ):
        return False
    if has_legal_form(text):
        return not _POSTCODE.search(text)
    is_sentence = text.endswith((".", ",")) or 2 * sum(word.islower() for word in words) > len(words)
    return sum(map(str.isalpha, text)) > 1 and not is_sentence and not any(map(str.isdigit, text))


def name_in_return_address(span: Span) -> Span | None:
    """Gives the name that begins a whole address on one line, as in "Tern Ltd · 9 Quay Street · Lowhaven"."""
    for part_break in _PART_BREAK.finditer(span.text):
        name = span.part(0, part_break.start())
        rest = span.text[part_break.end() :]
        if is_legal_form(_PART_BREAK.split(rest)[0]):
            continue
        has_street = any(_STREET.search(part) for part in _PART_BREAK.split(rest))
        return name if may_be_name(name.text) and has_street and _POSTCODE.search(rest) else None
    return None


def without_honorific(span: Span) -> Span:
    for honorific in vocabulary().words["honorifics"]:
        if span.text.endswith(honorific):
            return span.part(0, len(span.text) - len(honorific)).stripped(" \u3000")
    return span
