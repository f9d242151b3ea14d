"""Opens output folders of earlier formats. No other module knows them.

| Format | `owner.json` | A saved page |
|---|---|---|
| 1 | The source, a `key`, and the digests that were `written` | The model's reply |
| 2 | The source, and the digests that were `written` | A `reading`, with its own `key` |

In both, a key is a digest of the file, the model and the options together, so it can only be checked by a run
that has the same ones. Old saved pages therefore wait in `older/` for such a run. Meanwhile the published
JSON gives each page that was finished. Every step can be repeated after a kill.
"""

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.core.elements import size_of
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.backends.embedded import Embedded
from fastdeploy_vl.documents.backends.pool import Pool
from fastdeploy_vl.documents.backends.remote import Server
from fastdeploy_vl.documents.options import ReadingPlan
from fastdeploy_vl.documents.records import Cause, Doubt, PageResult
from fastdeploy_vl.documents.store.index import Index
from fastdeploy_vl.documents.store.keys import ReadingKeys, is_noted
from fastdeploy_vl.documents.store.layout import STATE, Extra, key_of, read_object, stem_of, write_object
from fastdeploy_vl.documents.store.page_cache import Readings
from fastdeploy_vl.documents.store.pictures import Picture, Pictures, pictures_of
from fastdeploy_vl.documents.store.rows import rows_folder
from fastdeploy_vl.documents.store.saved import (
    RESULT_ADAPTER,
    SavedPage,
    SavedPages,
    encode_result,
    page_files,
)
from fastdeploy_vl.documents.store.slot import FILES_RECORD, OWNER_RECORD, Slot
from fastdeploy_vl.models.dots_ocr.recipe import DotsOcrRecipe
from fastdeploy_vl.models.recipe import Answer, Region
from fastdeploy_vl.models.smolvlm.recipe import DoclingRecipe

FOLDER_VERSION = 3

# A damaged page raises one of these. It is passed over, and read again.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError)
_PICTURE_FILE = re.compile(r"page-\d+-(\d+\.png|boxes\.jpg)")
_UNKNOWN_VERSION = "unknown"  # Readings of such a version of a file go when it is next published.
_COPY_SECONDS = 10  # Copying a folder may leave a picture this much younger than its JSON.


# The folder as a whole


def upgrade_folder(root: Path) -> None:
    """Brings an output folder to today's format, once."""
    marker = root / STATE / ".version"
    version = read_object(marker).get("version")
    if version == FOLDER_VERSION:
        return
    if version is not None:
        raise InputError(f"{root} was written by a later release: upgrade, or name another folder")

    is_new = set(os.listdir(root / STATE)) <= {".lock"}
    if not is_new:
        slots = list(_all_slots(root))
        index = Index(root)
        for slot in slots:
            index.add(slot, slot.locate_source(), slot.sha256)
        _upgrade_cache(root, slots)
        _drop_stray_rows(root)
    write_object(marker, {"version": FOLDER_VERSION, "upgraded": not is_new})


def former_identities(root: Path, asker: Asker) -> list[object]:
    """Gives the identity that a pool had in format 2, where its addresses stood for its model.

    Only the first model that is found at those addresses inherits it.
    """
    was_upgraded = read_object(root / STATE / ".version").get("upgraded")
    if not (was_upgraded and isinstance(asker.backend, Pool)):
        return []
    addresses = sorted(asker.backend.urls)
    return [] if is_noted(root, addresses) else [addresses]


def discard_unowned_readings(root: Path) -> None:
    """Deletes the readings that belong to no document, since they may be of a file that has changed."""
    readings = Readings(root, _unowned_folder(root))
    for version in readings.versions():
        readings.remove(version)


def _unowned_folder(root: Path) -> Path:
    return root / STATE / ".unowned"


def _all_slots(root: Path) -> Iterator[Slot]:
    """Yields the names in the folder and its mirrored subfolders, but not in another output there."""
    for folder, subfolders, _ in os.walk(root):
        state = Path(folder, STATE)
        is_other_output = any((state / name).exists() for name in (".lock", ".pages", ".version"))
        if is_other_output and Path(folder) != root:
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        names = [path.parent.name for path in state.glob(f"*/{OWNER_RECORD}")]
        # The shorter name comes first, so that `scan-2` is before `scan-10`.
        names.sort(key=lambda name: (len(name), name))
        for name in names:
            yield open_slot(Path(folder), name)


def _upgrade_cache(root: Path, slots: list[Slot]) -> None:
    """Moves each reading of the shared cache in `.pages/` to the documents that have it saved."""
    cache = root / STATE / ".pages"
    if not cache.is_dir():
        return
    owners: dict[str, list[tuple[Path, str]]] = {}
    for slot in slots:
        for number, path in _older_pages(slot):
            reading = read_object(path).get("reading")
            version = _version_of(slot, number, reading)
            owners.setdefault(key_of(reading), []).append((slot.state, version))

    for path in list(cache.glob("*.json")):
        reading = read_object(path).get("reading", {})
        with contextlib.suppress(*_DAMAGE):
            stored = encode_result(_result_of_reading(reading, number=1))
            for state, version in owners.get(key_of(reading), [(_unowned_folder(root), _UNKNOWN_VERSION)]):
                Readings(root, state).put(version, path.stem, stored)
        path.unlink()
    shutil.rmtree(cache)


def _version_of(slot: Slot, number: int, reading: Any) -> str:
    """Gives the version of the file that an old reading is of, which is known only if it was published."""
    if not slot.sha256:
        return _UNKNOWN_VERSION
    published = SavedPages(slot.state, slot.sha256).get(number)
    if not published:
        return _UNKNOWN_VERSION
    try:
        elements = _result_of_reading(reading, number).elements
    except _DAMAGE:
        return _UNKNOWN_VERSION
    return slot.sha256 if elements == published.result.elements else _UNKNOWN_VERSION


def _drop_stray_rows(root: Path) -> None:
    """Deletes the rows of empty folders and mistyped names, and the hidden ones of files that moved."""
    rows = {path: read_object(path) for path in rows_folder(root).glob("*.json")}
    rows = {path: row for path, row in rows.items() if row.get("version") == 1}
    present = {row["causes"].get("file") for row in rows.values() if os.path.exists(row["real_path"])}
    for path, row in rows.items():
        content = row["causes"].get("file")
        if content:
            is_stray = content in present and not os.path.exists(row["real_path"])
        else:
            # Format 2 kept only the message of a failure.
            was_mistyped = row.get("failure", "").startswith("No such file")
            is_stray = was_mistyped or os.path.isdir(row["real_path"])
        if is_stray:
            path.unlink()


# One name


def open_slot(folder: Path, name: str) -> Slot:
    """Opens a name, in today's format."""
    slot = Slot(folder, name)
    owner = read_object(slot.state / OWNER_RECORD)
    if owner and "version" not in owner:
        _upgrade_slot(slot, owner)
    return slot


def _upgrade_slot(slot: Slot, owner: Mapping[str, Any]) -> None:
    _set_older_pages_aside(slot, owner)
    written = owner.get("written", [])
    digests = {slot.markdown.name: written, slot.json.name: written}
    for extra in (Extra.CHUNKS, Extra.TABLES):
        record = slot.state / f"{extra.value}.json"
        if record.exists():
            slot.extras.add(extra)
            digests |= read_object(record)
    if any(slot.pictures.glob("page-*-boxes.jpg")):
        slot.extras.add(Extra.DRAWINGS)

    published = read_object(slot.json)
    pictures: list[Picture] = []
    if isinstance(published.get("sha256"), str):
        slot.sha256 = published["sha256"]
        if digest_of(slot.json) in written:
            pictures = _import_published_pages(slot, published)
    digests |= _digests_of_pictures(slot, pictures)

    _describe_source(slot, published)

    write_object(slot.state / FILES_RECORD, digests)
    slot.save()
    for name in ("chunks.json", "tables.json", "draft", "draft.json", "draft.md"):
        (slot.state / name).unlink(missing_ok=True)


def _describe_source(slot: Slot, published: Mapping[str, Any]) -> None:
    """Works out the stem of the name, and where the source lies as seen from the output folder."""
    if not slot.source:
        return
    as_given = Path(str(published.get("source", slot.source)))
    if slot.name.startswith(f"{stem_of(as_given)}-"):
        slot.stem = stem_of(as_given)

    # If the path as it was typed now leads to an equal file elsewhere, the project was moved or copied.
    source = slot.source
    today = os.path.realpath(as_given)
    with contextlib.suppress(OSError):
        if today != source and os.path.isfile(today) and digest_of(as_given) == slot.sha256:
            source = today
    slot.relative_source = slot.path_from_here(source)


def _set_older_pages_aside(slot: Slot, owner: Mapping[str, Any]) -> None:
    older = _older_folder(slot)
    write_object(older / "key.json", {"key": owner.get("key")})
    for path in list(slot.state.glob("page-*")):
        if path.is_dir():
            shutil.rmtree(path)  # These pictures were never published, and are cropped again.
        elif read_object(path).get("version") in (None, 2):
            path.replace(older / path.name)


def _import_published_pages(slot: Slot, published: Mapping[str, Any]) -> list[Picture]:
    """Saves the JSON's pages, though without a key, and gives their pictures."""
    sha256 = published["sha256"]
    saved = SavedPages(slot.state, sha256)
    pictures = []
    for page in published["pages"]:
        if "error" not in page:
            reading = page | {"size": (page["width"], page["height"])}
            result = _result_of_reading(reading, page["page"])
            saved.put(SavedPage(result, key=None))
            pictures += pictures_of(result, sha256, drawn=True)
    paths = {picture.stamp: f"{slot.pictures.name}/{picture.name}" for picture in pictures}
    Pictures(slot, sha256).record(paths)
    return pictures


def _digests_of_pictures(slot: Slot, pictures: list[Picture]) -> dict[str, list[str]]:
    """Gives the digests that mark old pictures as written by us. The old formats kept none.

    A picture that looks edited gets an empty list, so that it is never replaced or deleted.
    """
    boxes = {picture.name: picture.box for picture in pictures}
    digests = {}
    for path in slot.pictures.glob("page-*"):
        if not (_PICTURE_FILE.fullmatch(path.name) and path.is_file()):
            continue
        box = boxes.get(path.name)
        is_resized = box is not None and _size_of_image(path) != size_of(box)
        is_younger = slot.json.exists() and path.stat().st_mtime > slot.json.stat().st_mtime + _COPY_SECONDS
        digests[f"{slot.pictures.name}/{path.name}"] = [] if is_resized or is_younger else [digest_of(path)]
    return digests


def _size_of_image(path: Path) -> tuple[int, int] | None:
    try:
        with Image.open(path) as image:
            return image.size
    except OSError:
        return None


# Saved pages


class OlderPages:
    """Takes over the old saved pages that this run's model and options have read."""

    def __init__(self, plan: ReadingPlan, open_model: Callable[[], Asker], keys: ReadingKeys) -> None:
        self._plan = plan
        self._open_model = open_model
        self._keys = keys

    def adopt(self, slot: Slot, sha256: str) -> None:
        """Converts each page in `older/` whose key matches this run, and saves it in today's format."""
        pages = _older_pages(slot)
        if not pages:
            return
        saved = SavedPages(slot.state, sha256)
        keys_v2 = [key_of(sha256, key) for key in self._keys.of_model]
        key_v1 = read_object(_older_folder(slot) / "key.json").get("key")
        for number, path in pages:
            stored = read_object(path)
            try:
                if stored.get("key") in keys_v2:
                    result = _result_of_reading(stored["reading"], number)
                elif "reply" in stored and key_v1 and key_v1 == self._key_v1(sha256):
                    result = self._result_of_reply(stored, number)
                else:
                    continue
            except _DAMAGE:
                continue
            saved.put(SavedPage(result, self._keys.of_model[0]))
            path.unlink()

    def _key_v1(self, sha256: str) -> str | None:
        """Rebuilds the key that format 1 would have had for this run, or gives None if it had none."""
        recipe = self._open_model().recipe
        if isinstance(recipe, DoclingRecipe):
            return None  # Format 1 had it transcribe, which is another reading.
        described = f"prompt={recipe.prompt!r}, options={recipe.options!r}, category={recipe.category!r}"
        if isinstance(recipe, DotsOcrRecipe):
            described = f"LayoutReader({described}, area={recipe.area!r})"
        else:
            described = f"Reader({described})"
        return key_of(sha256, self._identity_v1, described, self._plan.dpi, self._plan.max_tokens)

    @functools.cached_property
    def _identity_v1(self) -> object:
        """Gives the value by which format 1 identified the model within a key."""
        backend = self._open_model().backend
        if isinstance(backend, Pool):
            return backend.servers[0].address_identity
        if isinstance(backend, Server):
            return backend.address_identity
        assert isinstance(backend, Embedded)
        if backend.lora:
            return None  # Format 1 had no adapters.

        # The scores of a few tokens told one decoder from another. Old keys hold them, so the prompt and
        # the token ids must not change.
        engine = backend.engine
        engine.load()
        prompt = engine.prepare([{"role": "user", "content": "Hi"}])
        scores = [round(score, 3) for score in engine.score(prompt, [10, 20, 30, 40], exact=True)]
        image_options = engine.image_options.model_dump(mode="json")
        return [engine.fingerprint_v1.hex(), scores, image_options, engine.max_model_len]

    def _result_of_reply(self, stored: Mapping[str, Any], number: int) -> PageResult:
        recipe = self._open_model().recipe
        result = _result_of_reading({"size": stored["page_size"], "problems": stored["problems"]}, number)
        model_width, model_height = stored["model_size"]
        region = Region((0, 0, *result.size), (model_width, model_height), recipe.category)
        elements, flaws = recipe.elements(Answer(stored["reply"]), region)
        doubts = [*result.doubts, *(Doubt(Cause.MALFORMED, flaw) for flaw in flaws)]
        return replace(result, elements=elements, doubts=doubts)


def discard_older_pages(slot: Slot, sha256: str) -> None:
    """Deletes old saved pages, except those that a later run may still adopt.

    Those are the pages that this version of the file has only from its published JSON, without a key.
    """
    if not _older_folder(slot).exists():
        return
    saved = SavedPages(slot.state, sha256)
    for number, path in _older_pages(slot):
        page = saved.get(number)
        if not page or page.key:
            path.unlink()
    if not _older_pages(slot):
        shutil.rmtree(_older_folder(slot))


def _older_folder(slot: Slot) -> Path:
    return slot.state / "older"


def _older_pages(slot: Slot) -> list[tuple[int, Path]]:
    return page_files(_older_folder(slot))


def _result_of_reading(reading: Mapping[str, Any], number: int) -> PageResult:
    """Converts a reading of format 2, whose problems were sentences. An interruption was the last of them."""
    doubts = [Doubt(Cause.UNKNOWN, problem) for problem in reading["problems"]]
    if reading.get("interrupted"):
        doubts[-1] = replace(doubts[-1], cause=Cause.INTERRUPTED)
    return RESULT_ADAPTER.validate_python({**reading, "number": number, "doubts": doubts})
