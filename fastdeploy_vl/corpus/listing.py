"""Lists the input files, in the order in which `parse` would find them."""

import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.corpus.records import Source
from fastdeploy_vl.corpus.storage import Place
from fastdeploy_vl.documents.sources.finding import is_clutter, natural_order
from fastdeploy_vl.documents.store.layout import STATE, is_our_output


def list_sources(inputs: Sequence[object]) -> list[Source]:
    """Lists each file once. Whether one without a document's suffix is a document, a worker finds out."""
    places = [Place.of("an input", given) for given in inputs]
    are_folders = [place.is_folder() for place in places]
    folders = [
        place.path if is_folder else posixpath.dirname(place.path)
        for place, is_folder in zip(places, are_folders, strict=True)
    ]
    depth = _common_depth(folders)

    sources: dict[Place, Source] = {}
    for given, place, is_folder in zip(inputs, places, are_folders, strict=True):
        spelling = _spelling(given)
        files = place.files()
        paths = list(_wanted_paths(place.path, files)) if is_folder else [place.path]
        if not paths:
            raise InputError(f"{spelling} has no files")
        for path in sorted(paths, key=order_of):
            below = path.removeprefix(place.path).removeprefix("/")
            shown_as = _joined(spelling, below)
            relative_path = "/".join(_parts(path)[depth:])
            source = Source(Place(place.protocol, path), shown_as, relative_path, *files[path])
            sources.setdefault(source.place, source)
    return list(sources.values())


def order_of(path: str) -> str:
    """Gives a key that sorts paths folder by folder, and numbers by their value."""
    return "\0".join("\1".join(natural_order(part)) for part in path.split("/"))


def _wanted_paths(folder: str, paths: Iterable[str]) -> Iterator[str]:
    """Leaves out hidden files, and whatever some run has written among the inputs."""
    state_folders = _state_folders(paths)
    for path in paths:
        below = path.removeprefix(folder)
        # An object's key may have `.` or `..` as a part, which is then no hidden folder.
        if any(is_clutter(part) for part in _parts(below) if part not in (".", "..")):
            continue
        if state_folders and _is_output(Path(path), Path(folder), state_folders):
            continue
        yield path


def _state_folders(paths: Iterable[str]) -> set[Path]:
    """Finds each folder of a run's state, and the folders directly in it."""
    folders = set()
    for path in paths:
        output, separator, within = path.partition(f"/{STATE}/")
        if separator:
            state = Path(output, STATE)
            folders |= {state, state / within.partition("/")[0]}
    return folders


def _is_output(path: Path, root: Path, state_folders: set[Path]) -> bool:
    candidates = [each for each in (path, *path.parents) if root in each.parents]
    return any(is_our_output(each, state_folders.__contains__) for each in candidates)


def _common_depth(folders: Sequence[str]) -> int:
    """Counts the parts with which all these folders begin."""
    levels = zip(*map(_parts, folders), strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _spelling(given: object) -> str:
    """Writes an input as `parse` does in its results."""
    assert isinstance(given, str | os.PathLike)
    text = str(os.fspath(given))
    return text.rstrip("/") if "://" in text else str(Path(os.path.expanduser(text)))


def _joined(spelling: str, below: str) -> str:
    if not below:
        return spelling
    return below if spelling == "." else posixpath.join(spelling, below)
