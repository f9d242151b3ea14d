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
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import TypeAdapter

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
from fastdeploy_vl.documents.store.keys import ReadingKeys, reading_key
from fastdeploy_vl.documents.store.layout import STATE, Extra, key_of, read_object, write_object
from fastdeploy_vl.documents.store.page_cache import UNKNOWN_VERSION, UseLog, cache_folder
from fastdeploy_vl.documents.store.pictures import Picture, Pictures, pictures_of
from fastdeploy_vl.documents.store.rows import rows_folder
from fastdeploy_vl.documents.store.saved import SavedPage, SavedPages, encode_result
from fastdeploy_vl.documents.store.slot import Slot
from fastdeploy_vl.models.dots_ocr.recipe import DotsOcrRecipe
from fastdeploy_vl.models.recipe import Answer, Region
from fastdeploy_vl.models.smolvlm.recipe import DoclingRecipe

FOLDER_VERSION = 3

_RESULT = TypeAdapter(PageResult)
_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)  # A damaged page is passed over, and read again.
_PAGE_FILE = re.compile(r"page-(\d+)\.json")
_PICTURE_FILE = re.compile(r"page-\d+-(\d+\.png|boxes\.jpg)")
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
            index.add(slot, slot.sha256)
        _upgrade_cache(root, slots)
        _drop_rows_of_no_document(root)
    write_object(marker, {"version": FOLDER_VERSION})


def _all_slots(root: Path) -> Iterator[Slot]:
    """Yields the names in the folder and its mirrored subfolders, but not in another output there."""
    for folder, subfolders, _ in os.walk(root):
        state = Path(folder, STATE)
        is_other_output = any((state / name).exists() for name in (".lock", ".pages", ".version"))
        if is_other_output and Path(folder) != root:
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        # The shorter name comes first, so that `scan-2` is before `scan-10`.
        names = sorted(
            (path.parent.name for path in state.glob("*/owner.json")), key=lambda name: (len(name), name)
        )
        for name in names:
            yield open_slot(Path(folder), name)


def _upgrade_cache(root: Path, slots: list[Slot]) -> None:
    """Rewrites the cache's entries, and traces each to the documents that have the same reading saved."""
    owners: dict[str, list[Slot]] = {}
    for slot in slots:
        for _, path in _older_pages(slot):
            owners.setdefault(key_of(read_object(path).get("reading")), []).append(slot)

    for path in cache_folder(root).glob("*.json"):
        stored = read_object(path)
        if stored.get("version") != 2:
            continue
        own_slots = dict.fromkeys(owners.get(key_of(stored.get("reading")), ()))
        for slot in own_slots:
            UseLog(slot.state).add(slot.sha256 or UNKNOWN_VERSION, path.stem)
        if not own_slots:
            UseLog(path.parent).add(UNKNOWN_VERSION, path.stem)
        with contextlib.suppress(*_DAMAGE):
            write_object(path, encode_result(_result_of_reading(stored["reading"], number=1)))


def _drop_rows_of_no_document(root: Path) -> None:
    """Deletes the rows that an empty folder or a mistyped name left. They have no values, and no file."""
    for path in rows_folder(root).glob("*.json"):
        row = read_object(path)
        was_never_there = str(row.get("failure")).startswith("No such file")
        if not row.get("causes") and (was_never_there or os.path.isdir(row.get("real_path", ""))):
            path.unlink()


# One name


def open_slot(folder: Path, name: str) -> Slot:
    """Opens a name, in today's format."""
    slot = Slot(folder, name)
    owner = read_object(slot.state / "owner.json")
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

    write_object(slot.state / "files.json", digests)
    slot.save()
    for name in ("chunks.json", "tables.json", "draft", "draft.json", "draft.md"):
        (slot.state / name).unlink(missing_ok=True)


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
    """Records the pictures as ours, unless they look edited. No digests were kept of them."""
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

    def __init__(self, plan: ReadingPlan, asker: Asker, keys: ReadingKeys) -> None:
        self._plan = plan
        self._asker = asker
        self._keys = keys

    def accepted_keys(self) -> list[str]:
        """Lists the keys of today, and the one that a pool had when it was known by its addresses."""
        keys = list(self._keys.accepted)
        backend = self._asker.backend
        if isinstance(backend, Pool):
            keys.append(reading_key(sorted(backend.urls), self._plan, self._asker))
        return keys

    def adopt(self, slot: Slot, sha256: str) -> None:
        pages = _older_pages(slot)
        if not pages:
            return
        saved = SavedPages(slot.state, sha256)
        keys_v2 = [key_of(sha256, key) for key in self.accepted_keys()]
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
            saved.put(SavedPage(result, self._keys.current))
            path.unlink()

    def _key_v1(self, sha256: str) -> str | None:
        recipe = self._asker.recipe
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
        backend = self._asker.backend
        if isinstance(backend, Pool):
            return backend.servers[0].address_identity
        if isinstance(backend, Server):
            return backend.address_identity
        assert isinstance(backend, Embedded)
        if backend.lora:
            return None  # Format 1 had no adapters.

        # The scores of a few tokens told one decoder from another.
        engine = backend.engine
        prompt = engine.prepare([{"role": "user", "content": "Hi"}])
        scores = [round(score, 3) for score in engine.score(prompt, [10, 20, 30, 40], exact=True)]
        image_options = engine.image_options.model_dump(mode="json")
        return [engine.fingerprint_v1.hex(), scores, image_options, engine.max_model_len]

    def _result_of_reply(self, stored: Mapping[str, Any], number: int) -> PageResult:
        recipe = self._asker.recipe
        result = _result_of_reading({"size": stored["page_size"], "problems": stored["problems"]}, number)
        model_width, model_height = stored["model_size"]
        region = Region((0, 0, *result.size), (model_width, model_height), recipe.category)
        elements, flaws = recipe.elements(Answer(stored["reply"]), region)
        doubts = [*result.doubts, *(Doubt(Cause.MALFORMED, flaw) for flaw in flaws)]
        return replace(result, elements=elements, doubts=doubts)


def discard_older_pages(slot: Slot) -> None:
    """Deletes the old saved pages that no run has taken over."""
    if _older_folder(slot).exists():
        shutil.rmtree(_older_folder(slot))


def _older_folder(slot: Slot) -> Path:
    return slot.state / "older"


def _older_pages(slot: Slot) -> list[tuple[int, Path]]:
    pages = []
    for path in _older_folder(slot).glob("page-*.json"):
        match = _PAGE_FILE.fullmatch(path.name)
        if match:
            pages.append((int(match[1]), path))
    return pages


def _result_of_reading(reading: Mapping[str, Any], number: int) -> PageResult:
    """Converts a reading of format 2, whose problems were sentences. An interruption was the last of them."""
    doubts = [Doubt(Cause.UNKNOWN, problem) for problem in reading["problems"]]
    if reading.get("interrupted"):
        doubts[-1] = replace(doubts[-1], cause=Cause.INTERRUPTED)
    return _RESULT.validate_python({**reading, "number": number, "doubts": doubts})
