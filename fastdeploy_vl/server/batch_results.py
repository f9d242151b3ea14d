"""A batch's results. They are added as they come, and put into the input's order at the end."""

import contextlib
import hashlib
import itertools
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

import pydantic_core
from pydantic import BaseModel, Field, ValidationError

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.server.batch_file import OutputFile, Span, StorageError
from fastdeploy_vl.server.batch_pages import failure_of, good_pages
from fastdeploy_vl.server.replies import Json

_ID_START = "batch_req_"
_LINE_START = f'{{"id":"{_ID_START}'.encode()
_DIGEST_DIGITS = 16  # Each part of an id has this many hexadecimal digits.

# `earlier` has the answers of earlier runs that this run has neither used nor replaced so far.
_TABLES = (
    "earlier (custom_id TEXT, question TEXT, id TEXT, complete INT, start INT, size INT,"
    " PRIMARY KEY (custom_id, question))",
    "claimed (custom_id TEXT PRIMARY KEY, line INT, failed INT DEFAULT FALSE)",
    "results (line INT PRIMARY KEY, start INT, size INT)",
)
_IN_ORDER = "SELECT start, size FROM results ORDER BY line"
# An earlier answer is dropped only if the input has its custom_id, and no line with that id has failed.
_LEFT_OVER = (
    "SELECT start, size FROM earlier"
    " WHERE custom_id NOT IN (SELECT custom_id FROM claimed WHERE NOT failed) ORDER BY start"
)


def digest(value: object) -> str:
    """Hashes a JSON value to one part of an id. The order of keys counts, as it does in a schema."""
    return hashlib.sha256(pydantic_core.to_json(value)).hexdigest()[:_DIGEST_DIGITS]


class ResultId(NamedTuple):
    """The digests that say what a result answers, so that resuming needs no other file."""

    model: str  # This covers the weights, the dtype and the image options.
    question: str  # This covers the URL and the body.
    adapter: str = ""  # This covers the adapter's name.
    inputs: str = ""  # This covers the adapter's weights, local images, and a context that cut the reply.

    def __str__(self) -> str:
        return _ID_START + "".join(self)

    @classmethod
    def parse(cls, text: str) -> "ResultId":
        digits = text.removeprefix(_ID_START)
        starts = range(0, len(cls._fields) * _DIGEST_DIGITS, _DIGEST_DIGITS)
        return cls(*(digits[start : start + _DIGEST_DIGITS] for start in starts))


class Response(BaseModel):
    status_code: int
    request_id: str
    body: Json


class Result(BaseModel):
    """One line of the output, in OpenAI's batch format."""

    id: str = Field(pattern=f"^{_ID_START}")
    custom_id: str | None
    response: Response
    error: Json | None

    @classmethod
    def of(
        cls, result_id: ResultId, custom_id: str | None, status: int, body: Json, error: Json | None = None
    ) -> "Result":
        response = Response(status_code=status, request_id=str(result_id), body=body)
        return cls(id=str(result_id), custom_id=custom_id, response=response, error=error)

    @property
    def complete(self) -> bool:
        """Tells whether nothing failed. Earlier releases left `error` empty when only pages had."""
        return self.error is None and not failure_of(self.response.body)

    @property
    def has_answer(self) -> bool:
        """Tells whether it is worth keeping: it is complete, or some of its pages were read."""
        return self.complete or bool(good_pages(self.response.body))


class Earlier(NamedTuple):
    """An answer that an earlier run left in the file."""

    custom_id: str
    id: ResultId
    complete: bool
    span: Span


class Results:
    """The output's lines with an index of them. The index lies on disk, so memory does not grow."""

    def __init__(self, file: OutputFile, index: sqlite3.Connection, model_digest: str) -> None:
        self.model_digest = model_digest
        self._file = file
        self._index = index
        for table in _TABLES:
            self._query(f"CREATE TABLE {table}")
        self._read_earlier()

    def claim(self, custom_id: str, line: int) -> int:
        """Notes that a line has this id, and returns the number of the first line that has it."""
        self._query("INSERT OR IGNORE INTO claimed (custom_id, line) VALUES (?, ?)", custom_id, line)
        [first_line] = self._query("SELECT line FROM claimed WHERE custom_id = ?", custom_id)
        return int(first_line)

    def note_failure(self, custom_id: str) -> None:
        """Notes that a line with this id has failed, so that the id's earlier answers stay in the file."""
        self._query("UPDATE claimed SET failed = TRUE WHERE custom_id = ?", custom_id)

    def find_earlier(self, custom_id: str, question: str) -> Earlier | None:
        query = "SELECT id, complete, start, size FROM earlier WHERE custom_id = ? AND question = ?"
        row = self._query(query, custom_id, question)
        if row is None:
            return None
        result_id, complete, start, size = row
        return Earlier(custom_id, ResultId.parse(result_id), bool(complete), Span(start, size))

    def body_of(self, earlier: Earlier) -> Json:
        return Result.model_validate_json(self._file.read(earlier.span)).response.body

    def reuse(self, line: int, earlier: Earlier) -> None:
        """Makes an earlier answer the line's result."""
        self._place(line, earlier.span)
        self._forget(earlier)

    def add(self, line: int, result: Result, superseded: Earlier | None = None) -> None:
        """Writes the line's result, which may supersede an earlier answer to the same question."""
        data = pydantic_core.to_json(result.model_dump())
        span = self._file.append(data + b"\n")
        self._place(line, span)
        if superseded:
            self._forget(superseded)

    def finish(self) -> int:
        """Puts the results into the input's order. Returns the number of earlier answers kept after them."""
        with _index_errors():
            rows = itertools.chain(self._index.execute(_IN_ORDER), self._index.execute(_LEFT_OVER))
            self._file.rewrite(Span(*row) for row in rows)
        [count] = self._query(f"SELECT count(*) FROM ({_LEFT_OVER})")
        return int(count)

    def _place(self, line: int, span: Span) -> None:
        self._query("INSERT INTO results VALUES (?, ?, ?)", line, span.start, span.size)

    def _forget(self, earlier: Earlier) -> None:
        query = "DELETE FROM earlier WHERE custom_id = ? AND question = ?"
        self._query(query, earlier.custom_id, earlier.id.question)

    def _query(self, statement: str, *values: object) -> Any:
        """Runs a statement on the index, and returns its first row, or None."""
        with _index_errors():
            return self._index.execute(statement, values).fetchone()

    def _read_earlier(self) -> None:
        """Indexes the answers that the file has already, and mends its end if a run was killed there."""
        for number, (span, line) in enumerate(self._file.lines(), 1):
            if line.strip():
                try:
                    self._index_earlier(Result.model_validate_json(line), span)
                except (ValidationError, LookupError, TypeError):
                    if _is_cut_result(line):
                        self._file.truncate(span.start)
                        return
                    raise InputError(
                        f"line {number} of {self._file.path} is no result of a batch, "
                        "so it is not overwritten: name another file"
                    ) from None
            if not line.endswith(b"\n"):
                self._file.append(b"\n")
                return

    def _index_earlier(self, result: Result, span: Span) -> None:
        """Indexes a result that has an answer. Of two answers to one question, the later one counts."""
        if not result.has_answer:
            return
        result_id = ResultId.parse(result.id)
        if result_id.model != self.model_digest:
            raise InputError(
                f"{self._file.path} has the results of another model or of other options: name another file"
            )
        row = (result.custom_id, result_id.question, result.id, result.complete, span.start, span.size)
        self._query("INSERT OR REPLACE INTO earlier VALUES (?, ?, ?, ?, ?, ?)", *row)


def _is_cut_result(line: bytes) -> bool:
    """Tells whether the line is the start of a result that a killed run did not finish writing."""
    return not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)])


@contextlib.contextmanager
def _index_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StorageError(f"cannot write the batch's index in the temporary folder: {error}") from None
