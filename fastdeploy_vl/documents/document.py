"""From the readings of one source's pages to its Markdown, JSON and pictures."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import TypeAdapter, ValidationError

from fastdeploy_vl.documents.drawing import draw_boxes
from fastdeploy_vl.documents.elements import PICTURE, Element
from fastdeploy_vl.documents.markdown import to_markdown
from fastdeploy_vl.documents.readers import Reader, Reading
from fastdeploy_vl.documents.storage import Slot, write_whole

FORMAT_VERSION = 1
_READING = TypeAdapter(Reading)


@dataclass
class ParsedDocument:
    source: Path
    markdown: Path | None = None  # None, like `json`, if the source could not be opened
    json: Path | None = None
    pages: list[int] = field(default_factory=list)  # those that were read, now or in an earlier run
    errors: list[str] = field(default_factory=list)  # the file, or pages, that failed
    warnings: list[str] = field(default_factory=list)  # pages that may be incomplete


@dataclass
class Document:
    """Holds no page: each is saved as it ends, and read back one at a time."""

    result: ParsedDocument
    slot: Slot
    reader: Reader
    numbers: Sequence[int]
    header: Mapping[str, Any]  # of the JSON
    draw: bool
    margins: bool
    failures: dict[int, str] = field(default_factory=dict)

    def saved(self, number: int) -> Reading | None:
        try:
            return _READING.validate_python(self.slot.saved(number))
        except ValidationError:
            return None

    def lacks_images(self, number: int, reading: Reading) -> bool:
        elements, _ = self.reader.elements(reading)
        paths = list(self._pictures(number, elements).values())
        if self.draw:
            paths.append(self.slot.drawing(number))
        return not all(path.exists() for path in paths)

    def save(self, number: int, reading: Reading, page: Image.Image) -> None:
        self.slot.save(number, asdict(reading))
        elements, _ = self.reader.elements(reading)
        for index, path in self._pictures(number, elements).items():
            _write_image(path, page.crop(elements[index].box), "PNG")
        if self.draw:
            boxes = [(f"{n} {each.category}", each.box) for n, each in enumerate(elements, 1) if each.box]
            _write_image(self.slot.drawing(number), draw_boxes(page, boxes), "JPEG")

    def publish(self) -> None:
        self.result.errors += [f"page {number}: {error}" for number, error in sorted(self.failures.items())]
        self.slot.publish(self.slot.json, self._json())
        self.slot.publish(self.slot.markdown, self._markdown())
        self.result.markdown, self.result.json = self.slot.markdown, self.slot.json

    def _pictures(self, number: int, elements: Sequence[Element]) -> dict[int, Path]:
        return {
            index: self.slot.picture(number, index)
            for index, element in enumerate(elements)
            if element.category == PICTURE and (box := element.box) and box[0] < box[2] and box[1] < box[3]
        }

    def _links(self, number: int, elements: Sequence[Element]) -> dict[int, str]:
        return {index: self.slot.relative(path) for index, path in self._pictures(number, elements).items()}

    def _readings(self) -> Iterator[tuple[int, Reading | None]]:
        for number in self.numbers:
            yield number, None if number in self.failures else self.saved(number)

    def _markdown(self) -> Iterator[str]:
        gap = ""
        for number, reading in self._readings():
            text = f"<!-- page {number} could not be read -->"
            if reading:
                elements, _ = self.reader.elements(reading)
                text = to_markdown(elements, self._links(number, elements), margins=self.margins).strip("\n")
            if text:
                yield f"{gap}{text}\n"
                gap = "\n"

    def _json(self) -> Iterator[str]:
        """A line per page."""
        yield json.dumps({"version": FORMAT_VERSION, **self.header}, ensure_ascii=False)[:-1] + ', "pages": ['
        for position, (number, reading) in enumerate(self._readings()):
            page = self._page(number, reading) if reading else {"error": self.failures.get(number, "lost")}
            yield ("," if position else "") + "\n" + json.dumps({"page": number, **page}, ensure_ascii=False)
        yield "\n]}\n"

    def _page(self, number: int, reading: Reading) -> dict[str, Any]:
        elements, problems = self.reader.elements(reading)
        problems, links = [*reading.problems, *problems], self._links(number, elements)
        self.result.pages.append(number)
        if problems:
            self.result.warnings.append(f"page {number}: {'; '.join(problems)}")
        return {
            "width": reading.page_size[0],
            "height": reading.page_size[1],
            "problems": problems,
            "drawing": self.slot.relative(self.slot.drawing(number)) if self.draw else None,
            "elements": [asdict(each) | {"picture": links.get(index)} for index, each in enumerate(elements)],
        }


def _write_image(path: Path, image: Image.Image, kind: str) -> None:
    file = io.BytesIO()
    image.save(file, kind, quality=90)
    write_whole(path, file.getvalue())
