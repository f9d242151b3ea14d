"""Asking a model to read a page, and what its reply means."""

import contextlib
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.documents.backends import Backend
from fastdeploy_vl.documents.elements import TABLE, TEXT, Element, Size
from fastdeploy_vl.documents.repetition import RepetitionGuard
from fastdeploy_vl.documents.sources import MAX_PAGE_PIXELS
from fastdeploy_vl.documents.tables import otsl_to_html
from fastdeploy_vl.inputs.processor import Options


@dataclass(frozen=True)
class Reading:
    """What the model said about a page. It is saved, and all else follows from it."""

    reply: str
    page_size: Size
    model_size: Size  # of the image that was sent
    problems: list[str]


@dataclass(frozen=True)
class Reader:
    """Reads the page as one region. Saved pages are reused only by a reader with the same repr."""

    prompt: str
    options: Mapping[str, Any]  # mm_processor_kwargs
    category: str = TEXT

    def fitted(self, resolved: Options | None) -> "Reader":
        """For a model whose image options, with ours applied, are `resolved`. A server's are unknown."""
        return self

    def read(self, page: Image.Image, backend: Backend, stop: threading.Event) -> Reading:
        size, prompt, options = self._request(page.size)
        guard, reason = RepetitionGuard(), None
        image = page if size == page.size else page.resize(size, Image.Resampling.BICUBIC)
        with contextlib.closing(backend.stream(image, prompt, options)) as chunks:
            for text, finish_reason in chunks:
                reason = reason or finish_reason
                if guard.add(text) or stop.is_set():
                    break
        if not guard.repeated and reason not in ("stop", "length", "eos", "eos_token"):
            raise FastDeployVLError("the reply broke off" + (f" ({reason})" if reason else ""))
        guard.finish(cut_off=reason == "length")
        problems = []
        if guard.repeated:
            problems.append("the model repeated itself and was stopped")
        elif reason == "length":
            problems.append("the reply was cut off at the limit of tokens")
        return Reading(guard.text, page.size, size, problems)

    def elements(self, reading: Reading) -> tuple[list[Element], list[str]]:
        """The page's elements, and what was wrong with the reply's form."""
        if not (text := reading.reply.strip()):
            return [], []
        text = otsl_to_html(text) if self.category == TABLE else text
        return [Element(self.category, text, (0, 0, *reading.page_size))], []

    def _request(self, size: Size) -> tuple[Size, str, Mapping[str, Any]]:
        scale = min(1, math.sqrt(MAX_PAGE_PIXELS / math.prod(size)))
        return (max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)), self.prompt, self.options
