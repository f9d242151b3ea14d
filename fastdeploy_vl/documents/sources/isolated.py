"""Opens an untrusted file in a child process, so that a crash or a hang costs only that process."""

import contextlib
import functools
import math
import os
import resource
import sys
from dataclasses import replace
from operator import methodcaller
from typing import Any

from PIL import Image

from fastdeploy_vl.core.child_process import ChildProcess, ChildStopped
from fastdeploy_vl.core.elements import Box, Size
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.sources.opening import open_pages
from fastdeploy_vl.documents.sources.page import Page, Pages, PartRenderer
from fastdeploy_vl.documents.sources.pdf import MAX_PAGE_PIXELS
from fastdeploy_vl.models.recipe import scaled

RENDER_SECONDS = 60  # The child has this long to open the file, or to render a page.
_MAX_MEMORY_GIB = 4


class IsolatedFile:
    """A file that any thread may use. After a page that kills the child, another child renders the rest."""

    def __init__(self, data: bytes, dpi: int, password: str | None) -> None:
        make_renderer = functools.partial(_Renderer, data, dpi, password)
        self._child = ChildProcess("the renderer", make_renderer, {}, timeout=RENDER_SECONDS)

    def pages(self) -> Pages:
        return Pages(self._call("page_count"), self._page)

    def close(self) -> None:
        """Ends the child. A call that is under way fails."""
        self._child.close()

    def _page(self, number: int) -> Page:
        reply: tuple[Page, bool] = self._call("page", number)
        page, has_parts = reply
        if not has_parts:
            return page
        return replace(page, render_part=functools.partial(self._call, "part", number))

    def _call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the child's `_Renderer`."""
        try:
            return self._child(methodcaller(method, *arguments))
        except ChildStopped:
            limits = f"{RENDER_SECONDS} seconds and {_MAX_MEMORY_GIB} GiB"
            raise InputError(f"it cannot be rendered within {limits}") from None


class _Renderer:
    """The child's side. It opens the file at the first call, to which the limit of time applies."""

    def __init__(self, data: bytes, dpi: int, password: str | None) -> None:
        _confine_process()
        self._opening = open_pages(data, dpi, password)
        self._part_renderers: dict[int, PartRenderer | None] = {}

    def __call__(self, call: methodcaller) -> Any:
        try:
            return call(self)
        except InputError:
            raise
        except Exception as error:
            raise InputError(explain(error)) from None  # A decoder's own error might not pickle.

    def page_count(self) -> int:
        return self._pages.count

    def page(self, number: int) -> tuple[Page, bool]:
        """Gives a page that can be pickled, and whether its parts can be rendered again."""
        page = self._pages.render(number)
        self._part_renderers[number] = page.render_part
        if page.render_part:
            return replace(page, render_part=None), True
        return replace(page, image=_within_pixel_limit(page.image)), False

    def part(self, number: int, box: Box, size: Size) -> Image.Image:
        """Renders a box of a page anew at another size, as `Page.render_part` does."""
        if number not in self._part_renderers:  # An earlier child gave the page.
            self.page(number)
        render_part = self._part_renderers[number]
        assert render_part
        return render_part(box, size)

    @functools.cached_property
    def _pages(self) -> Pages:
        return self._opening.__enter__()  # The file stays open until the process ends.


def _confine_process() -> None:
    """Limits memory, and keeps the file's content out of core dumps and the server's log."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    max_bytes = _MAX_MEMORY_GIB << 30
    with contextlib.suppress(ValueError):  # A lower limit holds already.
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _within_pixel_limit(image: Image.Image) -> Image.Image:
    excess = math.prod(image.size) / MAX_PAGE_PIXELS
    if excess <= 1:
        return image
    return image.resize(scaled(image.size, excess**-0.5), Image.Resampling.BICUBIC)
