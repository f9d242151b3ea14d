"""From the readings of one source's pages to its Markdown, JSON and pictures."""

import contextlib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from fastdeploy_vl.core.elements import PICTURE, Element, area
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.files import write_whole
from fastdeploy_vl.documents.export.blocks import Block, blocks_of, markdown_of
from fastdeploy_vl.documents.export.chunks import chunks_of
from fastdeploy_vl.documents.export.drawing import draw_boxes
from fastdeploy_vl.documents.export.spreadsheets import as_csv, grid_of
from fastdeploy_vl.documents.fields.schema import Schema
from fastdeploy_vl.documents.records import Reading
from fastdeploy_vl.documents.store.saved import SavedPages
from fastdeploy_vl.documents.store.slots import OwnFiles, Slot

FORMAT_VERSION = 1
_PAGES = ', "pages": ['


@dataclass
class ParsedDocument:
    source: Path
    markdown: Path | None = None  # None, like `json`, if the source could not be opened
    json: Path | None = None
    pages: list[int] = field(default_factory=list)  # those that were read, now or in an earlier run
    errors: list[str] = field(default_factory=list)  # the file, or pages, that failed
    warnings: list[str] = field(default_factory=list)  # pages that may be incomplete, and fields in doubt
    fields: dict[str, Any] | None = None
    chunks: Path | None = None
    tables: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class Outputs:
    """What a run writes."""

    folder: Path
    mirrored: Path | None  # the folder whose subfolders it keeps
    schema: Schema | None
    chunks: bool
    tables: bool
    page_markers: bool
    draw: bool

    def folder_for(self, source: Path) -> Path:
        return (
            self.folder / Path(os.path.abspath(source)).parent.relative_to(self.mirrored)
            if self.mirrored
            else self.folder
        )


class Published:
    """The finished pages in a slot's JSON, which has a line for each. They are read back one at a time."""

    def __init__(self, path: Path) -> None:
        self._path, self.offsets, self.sha256 = path, dict[int, int](), None
        with contextlib.suppress(OSError, ValueError, LookupError), path.open("rb") as file:
            self.sha256 = json.loads(file.readline() + b"]}")["sha256"]
            while (offset := file.tell()) and (line := file.readline()).startswith(b"{"):
                if "error" not in (page := json.loads(line.rstrip(b",\n"))):
                    self.offsets[page["page"]] = offset

    def page(self, number: int) -> dict[str, Any]:
        with self._path.open("rb") as file:
            file.seek(self.offsets[number])
            return dict(json.loads(file.readline().rstrip(b",\n")))


@dataclass
class Document:
    """Holds no page: each is saved as it ends, and read back one at a time."""

    result: ParsedDocument
    slot: Slot
    saved: SavedPages
    numbers: Sequence[int]  # that were asked for
    header: Mapping[str, Any]  # of the JSON
    outputs: Outputs
    margins: bool
    failures: dict[int, str] = field(default_factory=dict)

    def lacks_images(self, number: int, reading: Reading) -> bool:
        folder = self._staged(number) if self._staged(number).exists() else self.slot.pictures
        names = [*_pictures(number, reading.elements).values(), *[_drawing(number)] * bool(self.outputs.draw)]
        return not all((folder / name).exists() for name in names)

    def save(self, number: int, reading: Reading, image: Image.Image) -> None:
        """The pictures first: a saved page's are staged, or else published."""
        page, folder = image.rotate(-reading.rotation, expand=True), self._staged(number)
        folder.mkdir(parents=True, exist_ok=True)
        for index, name in _pictures(number, reading.elements).items():
            _write_image(folder / name, page.crop(reading.elements[index].box), "PNG")
        if self.outputs.draw:
            boxes = [
                (f"{n} {each.category}", each.box) for n, each in enumerate(reading.elements, 1) if each.box
            ]
            _write_image(folder / _drawing(number), draw_boxes(page, boxes), "JPEG")
        self.saved.put(number, reading)

    def publish(self, fields: Mapping[str, Any]) -> None:
        """`fields` go into the JSON. A page that an earlier run finished stays, unless it is read anew."""
        earlier, slot = self._earlier(), self.slot
        numbers = sorted({*self.numbers, *earlier.offsets})
        staged = {n: self._staged(n) for n in numbers if self._staged(n).exists() and self.saved.get(n)}
        markdown = markdown_of(self.blocks(markers=self.outputs.page_markers))
        slot.publish(self._json(numbers, earlier, fields), markdown, staged, set(numbers))
        self.result.markdown, self.result.json = slot.markdown, slot.json
        # Those that an earlier run asked for are written too, or they would go stale.
        chunks, tables = (
            OwnFiles(slot.json.parent, slot.state / f"{kind}.json") for kind in ("chunks", "tables")
        )
        if self.outputs.chunks or chunks.were_written:
            lines = (
                json.dumps(chunk, ensure_ascii=False)
                for chunk in chunks_of(self.blocks(), self.header["source"])
            )
            data = "".join(line + "\n" for line in lines).encode(errors="backslashreplace")
            [self.result.chunks] = chunks.replace([(f"{slot.json.stem}.chunks.jsonl", data)])
        if self.outputs.tables or tables.were_written:
            found = enumerate((rows for block in self.blocks() for rows in block.tables()), 1)
            self.result.tables = tables.replace(
                (slot.relative(f"table-{n}.csv"), as_csv(grid_of(rows))) for n, rows in found
            )

    def blocks(self, *, markers: bool = False) -> Iterator[Block]:
        return blocks_of(self.pages(), margins=self.margins, markers=markers)

    def pages(self) -> Iterator[dict[str, Any]]:
        """All that the document has, as the JSON has them."""
        earlier = self._earlier()
        return (self._page(number, earlier) for number in sorted({*self.numbers, *earlier.offsets}))

    def _earlier(self) -> Published:
        earlier = Published(self.slot.json)
        if earlier.sha256 != self.header["sha256"]:
            if earlier.offsets and self.failures:
                raise FastDeployVLError(f"{self.slot.markdown} stays as it was, from before the file changed")
            earlier.offsets.clear()
        return earlier

    def _staged(self, number: int) -> Path:
        return self.slot.state / f"page-{number}-{self.saved.key[:16]}"

    def _page(self, number: int, earlier: Published) -> dict[str, Any]:
        if not (reading := self.saved.get(number)) or (
            number in self.failures and self.lacks_images(number, reading)
        ):
            kept = earlier.page(number) | {"kept": True} if number in earlier.offsets else None
            return kept or {"page": number, "error": self.failures.get(number, "lost")}
        pictures, drawn = (
            _pictures(number, reading.elements),
            self.outputs.draw
            and any(
                (folder / _drawing(number)).exists() for folder in (self._staged(number), self.slot.pictures)
            ),
        )
        page = {
            "page": number,
            "width": reading.size[0],
            "height": reading.size[1],
            "problems": reading.problems,
            "drawing": self.slot.relative(_drawing(number)) if drawn else None,
            "elements": [
                {"category": each.category, "text": each.text, "box": each.box}
                | {"picture": self.slot.relative(pictures[index]) if index in pictures else None}
                | ({} if each.confidence is None else {"confidence": each.confidence})
                | ({"doubt": each.doubt} if each.doubt else {})
                for index, each in enumerate(reading.elements)
            ],
        }
        extras = {"rotation": reading.rotation, "checks": list(map(asdict, reading.checks))}
        return page | {name: value for name, value in extras.items() if value}

    def _json(self, numbers: Sequence[int], earlier: Published, fields: Mapping[str, Any]) -> Iterator[str]:
        yield (
            json.dumps({"version": FORMAT_VERSION, **self.header, **fields}, ensure_ascii=False)[:-1] + _PAGES
        )
        asked = set(self.numbers)
        for position, number in enumerate(numbers):
            if (
                "error" not in (page := self._page(number, earlier))
                and number in asked
                and number not in self.failures
            ):
                self.result.pages.append(number)
                self.result.warnings += [f"page {number}: {'; '.join(page['problems'])}"] * bool(
                    page["problems"]
                )
            yield ("," if position else "") + "\n" + json.dumps(page, ensure_ascii=False)
        yield "\n]}\n"


def _pictures(number: int, elements: Sequence[Element]) -> dict[int, str]:
    return {
        index: f"page-{number}-{index + 1}.png"
        for index, element in enumerate(elements)
        if element.category == PICTURE and element.box and area(element.box)
    }


def _drawing(number: int) -> str:
    return f"page-{number}-boxes.jpg"


def _write_image(path: Path, image: Image.Image, kind: str) -> None:
    file = io.BytesIO()
    image.save(file, kind, quality=90)
    write_whole(path, file.getvalue())
