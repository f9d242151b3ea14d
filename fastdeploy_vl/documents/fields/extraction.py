"""Fills in a schema from a document. It gathers candidates, finds each in the text, ranks them, and flags."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.export.blocks import page_markdown
from fastdeploy_vl.documents.fields.absence import answers_beyond_transcript, doubt_about_absence
from fastdeploy_vl.documents.fields.choices import choice_verdict
from fastdeploy_vl.documents.fields.gathering import Gathering
from fastdeploy_vl.documents.fields.list_fields import ListField
from fastdeploy_vl.documents.fields.locating import Answer, located
from fastdeploy_vl.documents.fields.meaning import Meaning, meaning_of
from fastdeploy_vl.documents.fields.phrasing import phrases_of
from fastdeploy_vl.documents.fields.questions import Draft, Questions
from fastdeploy_vl.documents.fields.ranking import UNCONFIRMED, Ranking
from fastdeploy_vl.documents.fields.record import Record
from fastdeploy_vl.documents.fields.schema import Field, Schema
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.text import Phrase, Source, Text
from fastdeploy_vl.documents.fields.verdict import Verdict, note_in
from fastdeploy_vl.documents.fields.vocabulary import Kind
from fastdeploy_vl.documents.records import PageResult, Reader
from fastdeploy_vl.documents.sources.page import Page

_CUT_OFF = "the model's reply was cut off"


class Models(NamedTuple):
    """Who has read a document's pages, and who fills in the schema."""

    page_model: Callable[[], Asker]  # It is opened only if it has read a page, or must answer.
    fields_model: Asker | None = None  # If there is one, it gets the Markdown, and no image.


def extract(
    schema: Schema, models: Models, pages: Iterable[PageResult], render: Callable[[int], Page]
) -> Record:
    """`render` gives a page of the source by its number."""
    rotations: dict[int, int] = {}

    def upright(number: int) -> Page:
        return render(number).turned(rotations[number])

    phrases: list[Phrase] = []
    markdown = {}
    may_lack_text = False
    for page in pages:
        if page.failed:
            continue
        rotations[page.number] = page.rotation
        is_model_read = page.read_by in (Reader.MODEL, Reader.BOTH)
        is_transcript = is_model_read and not models.page_model().recipe.has_layout
        words = upright(page.number).words
        phrases += phrases_of(page, words, is_transcript=is_transcript)
        may_lack_text |= bool(page.doubts) and not words
        if models.fields_model:
            markdown[page.number] = page_markdown(page, margins=True)

    text = Text(phrases)
    if models.fields_model:
        questions = Questions(models.fields_model, schema, markdown, None)
    else:
        questions = Questions(models.page_model(), schema, text.plain_pages(), upright)
    return _Extraction(schema, text, questions, may_lack_text).record()


class _Extraction:
    """Decides one document's fields."""

    def __init__(self, schema: Schema, text: Text, questions: Questions, may_lack_text: bool) -> None:
        self._schema = schema
        self._questions = questions
        self._may_lack_text = may_lack_text
        self._meanings = {field.path: meaning_of(field) for field in schema.fields}
        self._lists = {field.path: ListField(field, schema) for field in schema.fields if field.is_list}
        columns = [meaning for each in self._lists.values() for meaning in each.columns]
        self._survey = Survey(text, list(self._meanings.values()), columns)
        self._gathering = Gathering(self._survey)

    def record(self) -> Record:
        record = Record()
        record.fields = self._object(self._schema.members, record)
        fault = self._schema.fault(record.fields)
        if fault:
            raise FastDeployVLError(f"the model's answers do not fit the schema ({fault})")
        return record

    @functools.cached_property
    def _drafts(self) -> list[Draft]:
        """A list is most of a reply, so the model is not asked for one that a table gives beyond doubt."""
        settled = [path for path, each in self._lists.items() if each.is_settled_by(self._survey)]
        return self._questions.drafts(
            [member for member in self._schema.members if member.path not in settled]
        )

    def _given(self, field: Field) -> Iterator[Any]:
        """Yields what the drafts have for a field."""
        for draft in self._drafts:
            value: Any = draft.values
            for name in field.path:
                value = value.get(name) if isinstance(value, dict) else None
            if value is not None:
                yield value

    def _object(self, members: Sequence[Field], record: Record) -> dict[str, Any]:
        """Gives an object, and notes its values' flags and evidence in the record."""
        found = {}
        for field in members:
            if not field.members:
                value = self._leaf(field, record)
            elif field.may_lack and not any(map(self._has_value, field.leaves())):
                value = None
            else:
                value = self._object(field.members, record)
            if value is not None or field.nullable:
                found[field.path[-1]] = value
        return found

    def _has_value(self, field: Field) -> bool:
        """Tells whether the model or the document gives a field, without pressing either for it."""
        if list(self._given(field)):
            return True
        if not field.type:
            return False
        ranking = Ranking(self._schema, self._meanings[field.path], self._gathering)
        return ranking.verdict([]).value is not None

    def _leaf(self, field: Field, record: Record) -> Any:
        meaning = self._meanings[field.path]
        if field.is_list:
            verdict = self._lists[field.path].verdict(list(self._given(field)), self._survey, record)
            is_from_model = not self._lists[field.path].is_settled_by(self._survey)
            if is_from_model and any(draft.is_cut_off for draft in self._drafts):
                verdict = Verdict(verdict.value, flag=verdict.flag or _CUT_OFF)
        elif field.type or meaning.kind is Kind.CURRENCY:
            verdict = self._copied(meaning)
        else:
            allowed = [value for value in self._given(field) if self._schema.allows(field.rules, value)]
            verdict = choice_verdict(meaning, allowed, self._survey)

        if verdict.value is None and not field.may_lack:
            verdict = self._forced(meaning)
        if verdict.value is None and not verdict.flag:
            verdict = Verdict(None, flag=self._doubt_about_absence(meaning))
        note_in(record, field.name, verdict)
        return verdict.value

    def _copied(self, meaning: Meaning) -> Verdict:
        """Decides a value that stands in the text. The model is asked again only if it is in doubt."""
        ranking = Ranking(self._schema, meaning, self._gathering)
        answers = self._answers(meaning, self._given(meaning.field))
        verdict = ranking.verdict(answers)
        may_be_absent = verdict.value is None and meaning.field.may_lack and meaning.concept is not None
        is_absent = may_be_absent and not self._doubt_about_absence(meaning)
        is_sure = verdict.value is not None and not verdict.flag
        if is_sure or is_absent or not self._survey.text.pages:
            return verdict

        pages = list(self._survey.text.pages)
        page = pages[-1] if meaning.kind is Kind.NUMBER else pages[0]  # Sums come last.
        if verdict.candidate:
            page = verdict.candidate.mention.span.phrase.page
        said = self._questions.short_answer(meaning.field, page)
        answers = self._answers(meaning, [said]) + answers
        verdict = ranking.verdict(answers)
        # A transcript may lack what the model sees when it is asked.
        is_transcript = any(phrase.source is Source.TRANSCRIPT for phrase in self._survey.text.phrases)
        if verdict.value is None and is_transcript:
            return ranking.last_resort(answers_beyond_transcript(meaning, answers))
        return verdict

    def _answers(self, meaning: Meaning, given: Iterable[Any]) -> list[Answer]:
        answers = [located(value, meaning.kind, self._survey) for value in given]
        return [answer for answer in answers if answer]

    def _doubt_about_absence(self, meaning: Meaning) -> str:
        if self._may_lack_text:
            return "none was found, but a page's reading is in doubt"
        if meaning.concept is None and any(draft.is_cut_off for draft in self._drafts):
            return _CUT_OFF
        if meaning.concept is None and not self._questions.are_understood:
            return "none of its labels was found, and a page model cannot be asked for it"
        return doubt_about_absence(meaning, self._survey, self._answers(meaning, self._given(meaning.field)))

    def _forced(self, meaning: Meaning) -> Verdict:
        """Gives a value to a field that must have one. An empty text or a zero saves the other fields."""
        field = meaning.field
        if not self._survey.text.pages:
            raise FastDeployVLError(f"no text was read, and the schema requires {field.name}")
        value = self._schema.without_forbidden_nulls(field.rules, self._questions.forced_value(field))
        if value is not None and self._schema.allows(field.rules, value):
            flag = "the model gave a value only when it had to" if field.type else UNCONFIRMED
            return Verdict(value, flag=flag)
        return Verdict(self._schema.blank_for(field), flag="no value was found")
