"""Chooses a field's value from the model's answers, by what the document's text bears out."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rapidfuzz import fuzz

from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.fields.labels import (
    Label,
    Labels,
    is_always_labelled,
    is_party,
    labels_a_party,
    with_synonyms,
)
from fastdeploy_vl.documents.fields.schema import Field, Schema
from fastdeploy_vl.documents.fields.values import Text, amounts_in, dates_in, words_of

NOT_IN_TEXT = "it is not in the text that was read"
_NOTHING = re.compile(
    r"(none|null|n ?a|unknown|no answer|unanswerable|not (given|specified|provided|available|mentioned))"
)
_SHAPES = {
    "date": r"^(?!(?:[A-Z]{3} ?|\W)?\d+(,\d{3})*[.,]\d\d\D{0,4}$).*\d",  # anything but a price
    "email": r"\S@\S",
    "phone": r"(\d\D{0,2}){6}",
    "number": r"\d",
}  # by a name's last word
_ADDRESS = re.compile(
    r",? \d+\w? (\w+ ){1,2}(Street|St|Road|Rd|Avenue|Ave|Lane|Drive|Way|Boulevard|Blvd)\b.*"
)
_RATE = re.compile(r"\b(rate|percent)")
_NO_LABEL = "no known label stands beside it"
_SEVERAL = "the document labels several values so"
_SAME_NAME = 88  # of 100: a name that the model has misread by a letter or two


class Verdict(NamedTuple):
    value: Any
    flag: str = ""


class Judge:
    def __init__(
        self,
        schema: Schema,
        pages: Sequence[tuple[int, str]],
        read: str,
        *,
        is_sure: bool,
        is_chat_model: bool,
    ) -> None:
        """`pages` have the surest text of each, and `read` is all that the model has read.

        A chat model's transcription is not `is_sure`: it may leave a label out, or give it another's value.
        """
        self.is_sure, self._is_chat_model = is_sure, is_chat_model
        self._schema, self.labels = schema, Labels(schema.fields, pages)
        self._surest = "\n".join(text for _, text in pages)
        self.text, self._text_of = Text(f"{self._surest}\n{read}"), functools.cache(Text)
        self._labelled_by_path = dict[tuple[str, ...], list[tuple[Label, Any]]]()

    def parsed(self, field: Field, text: str) -> Any:
        """The value that a short answer, or what follows a label, stands for. None if there is none."""
        value: Any = text.strip().strip('"')
        if field.kind != "string":
            amounts = amounts_in(value, percent=bool(_RATE.search(field.words)))
            if (
                len(amounts) > 1
                and len(prices := re.findall(r"\S*\d[.,]\d\d\b(?! ?%)", value)) == 1
                and not _RATE.search(field.words)
            ):
                amounts = amounts_in(prices[0])  # the others are counts
            value = amounts[0] if len(set(amounts)) == 1 or (amounts and "%" in value) else None
            value = (
                int(value) if value is not None and field.kind == "integer" and value.is_integer() else value
            )
        elif (date := next(dates_in(value), None)) and (
            field.rules.get("format") == "date" or "date" in field.words.split()
        ):
            value = date[field.rules.get("format") == "date"]
        else:
            value = _ADDRESS.sub("", value) if is_party(field) else value
            value = self._as_written(self.labels.without_own(field, value))
        return value if value is not None and self._schema.allows(field.rules, value) else None

    def _as_written(self, answer: str) -> str | None:
        """A full stop ends the answer, unless it is an abbreviation's, as in "Co."."""
        if not (words := words_of(answer)) or _NOTHING.fullmatch(words):
            return None
        abbreviated = re.search(r"\b[A-Za-z][a-z.]{0,3}\.$", answer) and re.search(
            rf"(?m)^.{{0,30}}{re.escape(answer)}(\t|$)", self._surest
        )
        return str(self.respelt(answer if abbreviated else answer.removesuffix(".")))

    def respelt(self, value: Any) -> Any:
        """A name that the model has written a little otherwise, as the document has it."""
        if (
            not isinstance(value, str)
            or value in self._surest
            or not 7 < len(value) < 200
            or re.search(r"\d", value)
        ):
            return value
        if not (found := fuzz.partial_ratio_alignment(value, self._surest, score_cutoff=_SAME_NAME)):
            return value
        near = self._surest[max(found.dest_start - 20, 0) : found.dest_end + 20]
        words, count = list(re.finditer(r"\S+", near)), len(value.split())
        runs = [
            near[first.start() : last.end()].rstrip(",;")
            for first, last in zip(words, words[count - 1 :], strict=False)
        ]
        best = max(runs, key=lambda run: fuzz.ratio(run, value), default=value)
        return best if fuzz.ratio(best, value) >= _SAME_NAME and "\n" not in best else value

    def is_confirmed(self, field: Field, value: Any) -> bool:
        """Whether it is what follows the field's own label."""
        if field.kind != "string":
            return any(value == own for _, own in self.labelled(field))
        return value is not None and any(
            value in self._text_of(label.value) and (words_of(value) == words_of(own) or value not in own)
            for label, own in self.labelled(field)
            if not is_party(field) or words_of(own) in words_of(value)  # and not just its address
        )

    def labelled(self, field: Field) -> list[tuple[Label, Any]]:
        """The field's own labels that have a value, with it."""
        if field.path not in self._labelled_by_path:
            found = (
                (label, self._labelled_value(field, label)) for label in self.labels.of(field) if label.plain
            )
            self._labelled_by_path[field.path] = [pair for pair in found if pair[1] is not None]
        return self._labelled_by_path[field.path]

    def _labelled_value(self, field: Field, label: Label) -> Any:
        """Without a colon, only a number or a code is sure to be the label's."""
        text = label.value if field.kind == "string" else label.rest
        if field.kind != "string":
            no_rate = _RATE.search(field.words) and "%" not in text and not _RATE.search(label.name)
            text = "" if no_rate or re.match(r"[^\W\d_]{4}", text) else text
        elif not label.marked and not next(dates_in(text[:30]), None):
            text = first if re.search(r"\d", first := text.partition(" ")[0]) else ""
        value = self.parsed(field, text)
        return value if value is not None and self._has_shape(field, value) else None

    def verdict(self, field: Field, answers: Sequence[Any], seen: Any = None) -> Verdict:
        """`answers` are the model's, or None for "absent". `seen` is the one from the image alone."""
        given = [one for one in dict.fromkeys(answers) if one is not None and self._has_shape(field, one)]
        labelled = [value for _, value in self.labelled(field)]
        if (
            not self.is_sure
            and labelled
            and seen in given
            and not self.is_confirmed(field, seen)
            and self._may_be_meant(field, seen)
        ):
            misread = field.kind != "string" and seen not in self.text
            both = (seen, labelled[-1]) if misread else (labelled[0 if field.kind == "string" else -1], seen)
            return Verdict(both[0], f"the model also read it as {brief(both[1])}")
        if confirmed := [answer for answer in given if self.is_confirmed(field, answer)]:
            several = field.kind != "string" and len(set(labelled)) > 1
            return Verdict(confirmed[0], _SEVERAL if several else self._date_doubt(field, confirmed[0]))
        if not self._is_chat_model:
            given = [answer for answer in given if not self._is_filler(field, answer)]
        steady = _all_alike(answers)
        if given and given[0] not in self.text:
            if not self._is_chat_model and (labelled or field.may_lack):
                stranger = f"the model's answer {brief(given[0])} is not in the text"
                return Verdict(next(reversed(labelled), None), stranger)
            if steady and (self.labels.of(field) or len(answers) == 1 or not self._lacks_label(field)):
                return Verdict(given[0], NOT_IN_TEXT)  # perhaps the text is what is wrong
        if labelled:
            return self._by_label(field, given, denied=steady and answers[0] is None)
        return self._without_label(field, given, answers, seen)

    def _by_label(self, field: Field, given: Sequence[Any], *, denied: bool) -> Verdict:
        """The label's value, which the model did not give."""
        labelled = [value for _, value in self.labelled(field)]
        value = labelled[0 if field.kind == "string" else -1]
        if not _all_alike(labelled):
            return Verdict(value, _SEVERAL)
        if rivals := [each for each in given if each in self.text and self._may_be_meant(field, each)]:
            return Verdict(value, f"the model read it as {brief(rivals[0])}")
        if denied and self._is_chat_model:
            return Verdict(value, "the model found none")
        return Verdict(value, self._date_doubt(field, value))

    def _without_label(
        self, field: Field, given: Sequence[Any], answers: Sequence[Any], seen: Any
    ) -> Verdict:
        labels, steady = self.labels.of(field), _all_alike(answers)
        free = [each for each in given if each in self.text and self._may_be_meant(field, each)]
        passed_over = f"the model gave {brief(free[0])}" if free and steady else ""
        if field.may_lack and not labels and self._lacks_label(field):
            sure = free and steady and len(answers) > 1
            return Verdict(free[0], _NO_LABEL) if sure else Verdict(None, passed_over)
        top = self.parsed(field, self.labels.letterhead(field))
        if top is not None and (not free or top in free):
            return Verdict(top, "" if free else "it is the name at the top, and not the model's answer")
        if field.may_lack and not (free and (steady or labels or not re.search(r"\d", str(free[0])))):
            unused = any(label.plain and label.rest for label in labels)
            return Verdict(None, "it has a label, but no value was found" if unused else passed_over)
        if not self.is_sure and seen in given and seen not in self.text:
            return Verdict(seen, NOT_IN_TEXT)
        if free and top is not None:
            return Verdict(free[0], f"the name at the top is {brief(top)}")
        if free and is_party(field) and not self._is_chat_model:
            return Verdict(free[0], _NO_LABEL)
        if free:
            several = not _all_alike(free)
            return Verdict(free[0], "the model gave several answers" if several else "")
        if given and given[0] in self.text:
            return Verdict(given[0], "in the text, it seems to be something else")
        return Verdict(given[0] if given else None, NOT_IN_TEXT)

    def _is_filler(self, field: Field, answer: Any) -> bool:
        """Held to a schema, a page model writes any digit where a number must be."""
        return (
            not isinstance(answer, str)
            and abs(answer) <= 9
            and f"{answer:g} {field.words.rpartition(' ')[2]}" not in self.text
        )

    def _lacks_label(self, field: Field) -> bool:
        """That shows a field to be absent only where the document's other labels are ones that we know."""
        return (
            is_always_labelled(field) and len({label.name for label in self.labels.found if label.plain}) > 1
        )

    def _may_be_meant(self, field: Field, value: Any) -> bool:
        """Unless the text has it under another label, or has it as a percentage where an amount is wanted."""
        rate = (
            field.kind != "string"
            and not _RATE.search(field.words)
            and re.search(rf"\b{value:g} ?%", self.text.text)
        )
        return not (rate or self._is_anothers(field, value))

    def _is_anothers(self, field: Field, value: Any) -> bool:
        names = {label.name for label in self.labels.of(field)}
        names |= with_synonyms({field.words.rpartition(" ")[2]} & {"email", "phone"})  # whosever it is
        owners = [label for label in self.labels.found if label.value and value in self._text_of(label.value)]
        if field.kind != "string":  # the 3 of a date is no count
            owners = [label for label in owners if not next(dates_in(label.value), None)]
        plain = [label for label in owners if label.plain and (label.marked or re.search(r"\d", str(value)))]
        whole = field.kind != "string" or any(
            len(words_of(label.value)) < 2 * len(words_of(value)) for label in plain
        )
        of_a_party = is_party(field) and any(label.plain and labels_a_party(label) for label in owners)
        return (of_a_party or (bool(plain) and whole)) and not any(label.name in names for label in owners)

    def _has_shape(self, field: Field, value: Any) -> bool:
        if field.kind == "string" and is_party(field):
            is_a_name = re.search(r"[^\W\d]", value) and not self.labels.is_label(value)
            return bool(is_a_name) and all(text != value for text, _ in dates_in(value))
        return bool(re.search(_SHAPES.get(field.words.rpartition(" ")[2], ""), str(value)))

    def _date_doubt(self, field: Field, value: Any) -> str:
        dates = list(dates_in(self.text.text)) if field.rules.get("format") == "date" else []
        written = {text for text, iso in dates if iso == value}
        unclear = {text for text, iso in dates if iso != value}
        return "its day and month could be the other way round" if written and written <= unclear else ""

    def strangers(self, value: Any, name: str) -> Iterator[str]:
        """The names of the numbers and texts within `value` that the document lacks."""
        if isinstance(value, dict | list):
            for key, member in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self.strangers(member, f"{name}.{key}")
        elif value is not None and not isinstance(value, bool) and value not in self.text:
            yield name


def _all_alike(values: Sequence[Any]) -> bool:
    return len({words_of(value) if isinstance(value, str) else value for value in values}) == 1
