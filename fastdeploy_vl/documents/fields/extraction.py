"""Asks the model for a document's fields: all at once, and then by itself each that the text leaves open."""

import contextlib
import html
import json
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pydantic_core
from PIL import Image

from fastdeploy_vl.core.elements import Box
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.export.blocks import blocks_of
from fastdeploy_vl.documents.export.spreadsheets import grid_of
from fastdeploy_vl.documents.fields.judging import NOT_IN_TEXT, Judge, Verdict
from fastdeploy_vl.documents.fields.printed_text import printed_text
from fastdeploy_vl.documents.fields.schema import Field, Schema
from fastdeploy_vl.documents.fields.values import words_of
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.models.recipe import Answer, Question, Region, scaled, within_limit

_IMAGE_TOKENS, _LEAST_WINDOW, _MOST_WINDOW = 2200, 500, 24_000  # room for a page; bytes of text in a question
_MOST_TOKENS, _SHORT_TOKENS, _LONGEST_ANSWER = 2000, 48, 200
_PAGE_MODEL_SIDE = 1024  # they take pages at full size, and get the text here anyway
_SHORT_LINE = 60
_MISSING = object()
_CUT_OFF = "the model's reply was cut off"
_PROSE = re.compile(r"summary|description|abstract|notes?|terms|comments?|text")


class Record(NamedTuple):
    fields: dict[str, Any]
    flags: dict[str, str]  # by a value's path, why it may be wrong


class Extraction:
    def __init__(
        self, schema: Schema, asker: Asker, pages: Iterable[PageResult], render: Callable[[int], Page]
    ) -> None:
        """`render` gives a page of the source by its number."""
        self._schema, self._asker, self._render = schema, asker, render
        self._texts, self._rotations = list[tuple[int, str]](), dict[int, int]()
        evidence, all_printed = list[tuple[int, str]](), True
        self._may_lack_text = False  # a scan's reading is in doubt
        for page in pages:
            if not page.failed and (text := _plain_text(page)):
                number, self._rotations[page.number] = page.number, page.rotation
                printed = printed_text(render(number).turned(self._rotations[number]))
                self._texts.append((number, text))
                evidence.append((number, _surest(printed, text)))
                all_printed &= bool(printed)
                self._may_lack_text |= bool(page.doubts) and not printed
        chats, self._shown = not asker.recipe.has_layout, dict[int, Image.Image]()
        is_sure = all_printed or not chats
        read = "\n".join(text for _, text in self._texts)
        self._judge = Judge(schema, evidence, read, is_sure=is_sure, is_chat_model=chats)
        self._cut_off = False  # one of the first replies was
        self._reply_tokens = min(asker.backend.context // 4, _MOST_TOKENS)

    def record(self) -> Record:
        drafts = [draft for page, text in self._windows() for draft in self._drafts(page, text)]
        flags = dict[str, str]()
        fields = self._object(self._schema.members, drafts, flags)
        if fault := self._schema.fault(fields):
            raise FastDeployVLError(f"the model's answers do not fit the schema ({fault})")
        return Record(fields, flags)

    def _object(
        self, members: Sequence[Field], drafts: Sequence[Any], flags: dict[str, str]
    ) -> dict[str, Any]:
        """Adds to `flags`."""
        found = dict[str, Any]()
        for field in members:
            values = [value for draft in drafts if (value := _at(draft, field.path)) is not _MISSING]
            if field.members:
                labelled = any(leaf.kind and self._judge.labelled(leaf) for leaf in field.leaves())
                absent = field.may_lack and not labelled and not any(map(_has_content, values))
                value = None if absent else self._object(field.members, drafts, flags)
            else:
                value, flag = self._copied(field, values) if field.kind else self._composed(field, values)
                if value is None and not field.may_lack:
                    value, flag = self._forced(field)
                flags |= dict.fromkeys(self._judge.strangers(value, field.name), NOT_IN_TEXT)
                flags |= {field.name: flag} if flag else {}
            if value is None and not values and self._cut_off:
                flags.setdefault(field.name, _CUT_OFF)
            if value is None and self._may_lack_text:
                flags.setdefault(field.name, "none was found, but a page's reading is in doubt")
            if value is not None or field.nullable:
                found[field.path[-1]] = value
        return found

    def _copied(self, field: Field, values: Sequence[Any]) -> Verdict:
        judge = self._judge
        valid = [value for value in values if value is None or self._schema.allows(field.rules, value)]
        answers = [judge.respelt(value) for value in valid if value is not None] or valid[:1]
        settled = judge.is_sure and any(judge.is_confirmed(field, answer) for answer in set(answers))
        seen = self._short_answer(field) if self._texts and not settled else []
        return judge.verdict(field, [*seen, *answers], *seen)

    def _short_answer(self, field: Field) -> list[Any]:
        """Small models answer a question far better than they fill in JSON. Empty if it is no answer."""
        if self._asker.recipe.has_layout:  # a page model answers none
            return []
        labelled = [label.page for label in self._judge.labels.of(field) if label.plain]
        page = (labelled or [number for number, _ in self._texts])[
            0 if field.kind == "string" else -1
        ]  # sums come last
        about = f" ({field.rules['description']})" if field.rules.get("description") else ""
        amount = " amount" * (
            field.kind != "string" and field.words in ("tax", "vat", "discount")
        )  # and not its rate
        prompt = f"What is the {field.words}{amount}{about}? If the document does not give it, answer none."
        prompt += "\nGive a very brief answer."
        answer = self._ask(page, prompt, _SHORT_TOKENS)
        text = answer.text.strip()
        unusable = (
            answer.is_unfinished
            or len(text) > _LONGEST_ANSWER
            or re.search(r"[\n{]", text)
            or text == dict(self._texts)[page].strip()
        )
        return [] if unusable else [self._judge.parsed(field, text)]

    def _composed(self, field: Field, values: Sequence[Any]) -> Verdict:
        """A list, an object or a choice. Lists go on from one part of the text to the next."""
        schema, flag = self._schema, ""
        given = [schema.without_forbidden_nulls(field.rules, value) for value in values if value is not None]
        if given and all(isinstance(value, list) for value in given):
            items, rules = [item for value in given for item in value], field.rules.get("items", {})
            whole = [item for item in items if not isinstance(rules, dict) or schema.allows(rules, item)]
            given = [whole, *given]
            if len(whole) < len(items) or not schema.allows(field.rules, whole):
                flag = "items that do not fit the schema are left out"
        valid = [value for value in given if schema.allows(field.rules, value)]
        if valid and not isinstance(valid[0], list):
            # One part of the text is enough to make a thing true.
            valid.sort(key=lambda value: value is False or any(self._judge.strangers(value, "")))
            flag = "parts of the document give different answers" * any(each != valid[0] for each in valid)
        best = next(iter(valid), None)
        return Verdict(best, _CUT_OFF if self._cut_off and isinstance(best, list | dict) else flag)

    def _forced(self, field: Field) -> Verdict:
        """For a field that must have a value, and has none so far."""
        if not self._texts:
            raise FastDeployVLError(f"no text was read, and the schema requires {field.name}")
        page, text = next(self._windows())
        answer = self._ask(page, _prompt(text, [field]), self._reply_tokens, self._schema.strict_for(field))
        value = _at(_object_in(answer), field.path[-1:])
        value = None if value is _MISSING else self._schema.without_forbidden_nulls(field.rules, value)
        if value is None and self._schema.allows(field.rules, ""):  # so that the other fields are not lost
            return Verdict("", "no value was found")
        return Verdict(value, "the model gave a value only when it had to" if field.kind else "")

    def _drafts(self, page: int, text: str) -> Iterator[dict[str, Any]]:
        fields = self._schema.fields
        short = all(field.kind and not _PROSE.fullmatch(field.words.rpartition(" ")[2]) for field in fields)
        most = _SHORT_TOKENS * (len(fields) + 1) if short else _MOST_TOKENS
        try:
            answer = self._ask(
                page, _prompt(text, fields), min(most, self._reply_tokens), self._schema.strict
            )
        except InputError as error:
            if len(text) < _LEAST_WINDOW or not re.search("too long|context|length", str(error)):
                raise
            middle = text.rfind("\n", 0, len(text) // 2) + 1 or len(text) // 2
            yield from (
                draft for half in (text[:middle], text[middle:]) for draft in self._drafts(page, half)
            )
            return
        self._cut_off |= answer.is_unfinished
        yield _object_in(answer)

    def _windows(self) -> Iterator[tuple[int, str]]:
        """As much of the text as a question has room for, with the page on which it begins."""
        room = 2 * (self._asker.backend.context - _IMAGE_TOKENS - self._reply_tokens)
        room, first, held, size = min(max(room, 2 * _LEAST_WINDOW), _MOST_WINDOW), 0, list[str](), 0
        for page, text in self._texts:
            for line in (part for whole in text.splitlines() for part in textwrap.wrap(whole, _LEAST_WINDOW)):
                if held and size + len(line.encode()) > room:
                    yield first, "\n".join(held)
                    held, size = [], 0
                first, size = first if held else page, size + len(line.encode()) + 1
                held.append(line)
        if held:
            yield first, "\n".join(held)

    def _ask(
        self, number: int, prompt: str, max_tokens: int, schema: Mapping[str, Any] | None = None
    ) -> Answer:
        recipe = self._asker.recipe
        if number not in self._shown:
            page = self._render(number).turned(self._rotations[number])
            size = within_limit(page.image.size)
            size = scaled(size, min(_PAGE_MODEL_SIDE / max(size), 1)) if recipe.has_layout else size
            self._shown = {number: page.cut(page.box, size)}
        image = self._shown[number]
        # A document's text must not pass for the model's own markers.
        prompt = re.sub(r"<(?=[|\w\uff5c/])", "< ", prompt)
        region = Region((0, 0, *image.size), image.size)
        return self._asker.ask(
            Question(
                region,
                image,
                prompt,
                recipe.options,
                max_tokens=max_tokens,
                schema=schema,
                about_fields=True,
            )
        )


def _prompt(text: str, fields: Sequence[Field]) -> str:
    names = [
        field.name + (f" ({about})" if (about := field.rules.get("description")) else "") for field in fields
    ]
    return f"{text}\n\nExtract these fields as JSON, with null for any that is not given: {', '.join(names)}"


def _object_in(answer: Answer) -> dict[str, Any]:
    """Of a reply that is cut off, the members before the last, which may be half a number."""
    text = answer.text[max(answer.text.find("{"), 0) :]
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(
            text[: max(text.rfind(","), 0)] if answer.is_unfinished else text.rstrip("` \n"),
            allow_partial=True,
            allow_inf_nan=False,
        )
        json.dumps(value, allow_nan=False)
        return value if isinstance(value, dict) else {}
    return {}


def _at(value: Any, path: Sequence[str]) -> Any:
    for name in path:
        value = value.get(name, _MISSING) if isinstance(value, dict) else _MISSING
    return value


def _has_content(value: Any) -> bool:
    return any(map(_has_content, value.values())) if isinstance(value, dict) else value is not None


def _plain_text(page: PageResult) -> str:
    """Without markup. A table has a line for each row, or for each column if it has one row of values."""
    lines, rows = list[str](), dict[int, Box]()  # the boxes of the short lines, by their places
    for block in blocks_of([page], margins=True):
        grids, box = [list(grid_of(table)) for table in block.tables()], block.places[0][1]
        for grid in grids:
            across = len(grid) == 2 and len(grid[0]) > 2
            lines += map(": ".join, zip(*grid, strict=False)) if across else (" ".join(row) for row in grid)
        text = "" if grids else html.unescape(re.sub(r"(?m)^#+ |\*\*|\\(?=\W|_)", "", "".join(block.parts)))
        if box and 0 < len(text) < _SHORT_LINE:  # a label and its value may be elements of their own
            middle = (box[1] + box[3]) / 2
            beside = (
                place for place, other in rows.items() if other[1] < middle < other[3] and other[2] <= box[0]
            )
            rows[place := next(beside, len(lines))] = box
            if place < len(lines):
                lines[place], text = f"{lines[place]}\t{text}", ""
        lines += filter(None, [text])
    return "\n".join(lines).strip()


def _surest(printed: str, read: str) -> str:
    """A PDF's own lines keep labels beside their values. They do alone if they are most of the page."""
    theirs, ours = words_of(printed).split(), words_of(read).split()
    shared = (Counter(theirs) & Counter(ours)).total()
    return printed if shared >= 0.5 * max(len(theirs), len(ours), 1) else f"{printed}\n{read}".strip()
