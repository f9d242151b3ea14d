"""Puts one document's files into the output, in place of its earlier ones."""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.corpus.records import Entry, Status, Task
from fastdeploy_vl.corpus.storage import PathError, Place
from fastdeploy_vl.documents.parsing import ParsedDocument
from fastdeploy_vl.documents.store.layout import STATE, stays_inside


def upload(task: Task, document: ParsedDocument, output: Place) -> Entry:
    """Gives the entry that describes the output afterwards. A poorer reading replaces nothing."""
    errors = [error.replace(str(document.source), task.source.shown_as) for error in document.errors]
    if not (document.markdown and document.pages) or _has_lost_pages(task, document):
        return task.unread(Status.FAILED, errors)

    new_files = _files_in(document.markdown.parent, posixpath.dirname(task.name))
    digests = {name: digest_of(path) for name, path in new_files.items()}
    old_digests = _earlier_files(task)
    try:
        # A file whose content would not change stays as it is, even if the user has edited it.
        same = {name for name, digest in old_digests.items() if digests.get(name) == digest}
        replaced = {name: digest for name, digest in old_digests.items() if name not in same}
        edited = _first_edited(output, replaced, digests)
        if edited:
            reason = f"{edited.url} was edited, so it is kept; move it away to get the new results"
            return task.unread(Status.FAILED, [*errors, reason])
        for name, path in new_files.items():
            if name not in same or not (output / name).exists():
                (output / name).upload(path)
        for name in old_digests.keys() - new_files.keys():
            (output / name).remove()
    except PathError as error:
        return task.unread(Status.FAILED, [*errors, str(error)])

    return task.entry(
        _status_of(document),
        errors=errors,
        files_version=task.source.version,
        files=digests,
        read_by=dict(Counter(document.read_by.values())),
        flags=document.warnings,
        fields=document.fields,
        field_flags=document.field_flags,
    )


def _has_lost_pages(task: Task, document: ParsedDocument) -> bool:
    earlier = task.earlier
    if not (document.errors and earlier and earlier.files_version == task.source.version):
        return False
    return len(document.pages) < earlier.page_count


def _files_in(results: Path, output_folder: str) -> dict[str, Path]:
    """Finds a document's files, by their paths in the output. The Markdown comes after its pictures."""
    files = {}
    for path in sorted(results.rglob("*"), key=lambda path: path.suffix == ".md"):
        relative = path.relative_to(results)
        if path.is_file() and relative.parts[0] != STATE:
            files[posixpath.join(output_folder, relative.as_posix())] = path
    return files


def _earlier_files(task: Task) -> dict[str, str]:
    """Gives the files that are this task's to replace. A record may have been written by anybody."""
    earlier = task.earlier
    if not earlier or earlier.name != task.name:
        return {}
    return {name: digest for name, digest in earlier.files.items() if stays_inside(name)}


def _first_edited(output: Place, old: Mapping[str, str], new: Mapping[str, str]) -> Place | None:
    """Finds an earlier file that no run has written. A killed worker may have left one of the new files."""
    for name, old_digest in old.items():
        place = output / name
        if place.exists() and hashlib.sha256(place.read()).hexdigest() not in (old_digest, new.get(name)):
            return place
    return None


def _status_of(document: ParsedDocument) -> Status:
    if document.errors:
        return Status.FAILED
    return Status.FLAGGED if document.warnings else Status.READ
