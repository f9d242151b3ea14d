"""A batch's output as a file of lines, which stays whole when a write fails or the run is killed."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fastdeploy_vl.core.errors import FastDeployVLError, InputError


class StorageError(FastDeployVLError):
    """Results cannot be stored. That ends the run, whereas other errors fail one line."""


class Span(NamedTuple):
    """Says where a line lies in the file, in bytes."""

    start: int
    size: int


class OutputFile:
    """The output, locked for this process until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._explained():
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not a regular file")
            path.parent.mkdir(parents=True, exist_ok=True)
            # A buffer would keep the bytes of a failed write, and try them again later.
            self._file = path.open("a+b", buffering=0)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise InputError(f"another run is writing {path}") from None

    def close(self) -> None:
        with self._explained():
            self._file.close()

    def lines(self) -> Iterator[tuple[Span, bytes]]:
        """Yields each line with its place. The last one may lack its newline."""
        with self._explained(), open(self._file.fileno(), "rb", closefd=False) as reader:
            start = reader.seek(0)
            for line in reader:
                yield Span(start, len(line)), line
                start += len(line)

    def read(self, span: Span) -> bytes:
        with self._explained():
            return os.pread(self._file.fileno(), span.size, span.start)

    def append(self, data: bytes) -> Span:
        """Adds all of `data` to the end of the file, or none of it."""
        with self._explained():
            start = self._file.seek(0, os.SEEK_END)
            try:
                written = 0
                while written < len(data):
                    written += self._file.write(data[written:])
            except OSError:
                self._file.truncate(start)
                raise
        return Span(start, len(data))

    def truncate(self, size: int) -> None:
        with self._explained():
            self._file.truncate(size)

    def rewrite(self, spans: Iterable[Span]) -> None:
        """Replaces the file by these of its lines, in this order. A failure leaves it as it was."""
        with (
            self._explained(),
            tempfile.NamedTemporaryFile(
                dir=self.path.parent, prefix=".", suffix=".partial", delete=False
            ) as draft,
        ):
            try:
                for span in spans:
                    draft.write(self.read(span).rstrip() + b"\n")
                draft.flush()
                os.fsync(draft.fileno())
                shutil.copymode(self.path, draft.name)
                os.replace(draft.name, self.path)
            finally:
                Path(draft.name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"cannot write {self.path}: {error.strerror or error}") from None
