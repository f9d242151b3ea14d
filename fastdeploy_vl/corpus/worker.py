"""Reads groups of files with one warm model: it downloads them, parses them, and uploads the results."""

import contextlib
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.corpus.records import Entry, Job, Status, Task
from fastdeploy_vl.corpus.settings import settings_of
from fastdeploy_vl.corpus.state import State
from fastdeploy_vl.corpus.storage import PathError, StorageError
from fastdeploy_vl.corpus.uploading import upload
from fastdeploy_vl.documents.backends.embedded import Embedded
from fastdeploy_vl.documents.options import plan_reading
from fastdeploy_vl.documents.parsing import open_parser
from fastdeploy_vl.documents.sources.finding import Found, has_document_content, has_document_suffix
from fastdeploy_vl.documents.store.layout import Alias, OutputOptions, locked
from fastdeploy_vl.documents.writing_options import plan_writing


def new_scratch_name() -> str:
    return f"fastdeploy-vl-{uuid.uuid4().hex}"


def clear_scratch(name: str) -> Path:
    """Deletes a worker's folder of downloads, and gives its path on this machine."""
    folder = Path(tempfile.gettempdir(), name)
    shutil.rmtree(folder, ignore_errors=True)
    return folder


class Worker:
    def __init__(self, job: Job, scratch_name: str) -> None:
        """Loads the model at once, so that no file is blamed if that kills the process.

        A worker takes over the `scratch_name` of one that died, and so deletes what that has left.
        """
        self._scratch = clear_scratch(scratch_name)
        self._output = job.output
        state = State(job.output)
        if not state.exists():
            raise InputError(
                f"a worker cannot see {job.output.url}: all nodes need the same storage and keys"
            )

        self._writing = plan_writing(job.writing)
        self._stack = contextlib.ExitStack()
        self._parser = self._stack.enter_context(
            open_parser(plan_reading(job.model, job.reading), self._writing)
        )
        state.claim(settings_of(self._parser, self._writing))
        backend = self._parser.model.asker().backend
        if job.has_work and isinstance(backend, Embedded):
            backend.engine.load()

    def __call__(self, tasks: Sequence[Task]) -> list[Entry]:
        """Gives an entry for each task. Trouble with the storage as a whole is raised instead."""
        self._scratch.mkdir(mode=0o700)
        try:
            # Each group has a path of its own, since the parser knows its last open file by the path.
            return self._read(tasks, self._scratch / uuid.uuid4().hex)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def close(self) -> None:
        self._stack.close()

    def _read(self, tasks: Sequence[Task], scratch: Path) -> list[Entry]:
        entries = []
        tasks_by_copy: dict[Path, Task] = {}
        for number, task in enumerate(tasks):
            try:
                copy = _download(task, scratch / "in" / str(number))
            except StorageError as error:
                if not isinstance(error, PathError):
                    task.source.place.check_storage()  # If that passes, only this object is damaged.
                entries.append(task.unread(Status.FAILED, [str(error)]))
                continue
            if copy:
                tasks_by_copy[copy] = task
            else:
                entries.append(task.unread(Status.SKIPPED))

        # Each copy lies in a folder of its own, and so do its results.
        aliases = {
            copy: Alias(task.source.shown_as, posixpath.basename(task.name))
            for copy, task in tasks_by_copy.items()
        }
        writing = self._writing
        outputs = OutputOptions(
            scratch / "out", scratch / "in", writing.extras, writing.page_markers, aliases
        )
        with locked(outputs.folder):
            documents = self._parser.parse(Found(list(tasks_by_copy), []), outputs)
        for document in documents:
            entries.append(upload(tasks_by_copy[document.source], document, self._output))
        return entries


def _download(task: Task, folder: Path) -> Path | None:
    """Gives the path of the file's copy, or None if it is no document."""
    source = task.source
    suffix = ""
    if has_document_suffix(source.relative_path):
        suffix = posixpath.splitext(source.relative_path)[1]
    else:
        with source.place.opened() as file:
            if not has_document_content(file):
                return None

    folder.mkdir(parents=True)
    copy = folder / f"document{suffix}"
    source.place.download(copy)
    return copy
