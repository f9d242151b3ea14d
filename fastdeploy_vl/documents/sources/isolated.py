"""Pages from a file that a stranger sent. Another process opens it, so a crash or a hang costs only that."""

import contextlib
import functools
import math
import pickle
import resource
import subprocess
import sys
import threading
from dataclasses import replace
from typing import Any

from PIL import Image

from fastdeploy_vl.core.elements import Box, Size
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.sources.opening import Pages, open_pages
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.sources.pdf import MAX_PAGE_PIXELS
from fastdeploy_vl.models.recipe import scaled

RENDER_SECONDS = 60
_MOST_MEMORY = 4 << 30
# The path is set before any import, since `python -c` would search the current folder first.
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class IsolatedFile:
    """Any thread may use it. After a page that kills the process, another one renders the rest."""

    def __init__(self, data: bytes, dpi: int, password: str | None) -> None:
        self._opening, self._lock, self._closed = (data, dpi, password), threading.Lock(), False
        self._child: subprocess.Popen[bytes] | None = None

    def pages(self) -> Pages:
        return Pages(self._call("count"), self._page)

    def close(self) -> None:
        """It does not wait for a call that is under way: that fails."""
        self._closed = True
        if child := self._child:
            child.kill()
        with self._lock:
            self._reap()

    def _page(self, number: int) -> Page:
        page, has_parts = self._call("page", number)
        return replace(page, render=functools.partial(self._call, "part", number) if has_parts else None)  # type: ignore[no-any-return]

    def _call(self, *request: object) -> Any:
        with self._lock:
            if self._closed:
                raise InputError("the reading was cancelled")
            messages: list[object] = [request] if self._child else [self._opening, request]
            pipe = subprocess.PIPE
            self._child = child = self._child or subprocess.Popen(
                [sys.executable, "-c", _CHILD, *map(str, sys.path)],
                stdin=pipe,
                stdout=pipe,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert child.stdin
            assert child.stdout
            (timer := threading.Timer(RENDER_SECONDS, child.kill)).start()
            try:
                child.stdin.write(b"".join(map(pickle.dumps, messages)))
                child.stdin.flush()
                fault, result = pickle.load(child.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                self._reap()
                raise InputError(
                    f"it cannot be rendered within {RENDER_SECONDS} seconds and {_MOST_MEMORY >> 30} GiB"
                ) from None
            finally:
                timer.cancel()
        if fault:
            raise InputError(fault)
        return result

    def _reap(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(OSError), child:
                child.kill()


def serve() -> None:
    """The child's side. It ends with its input."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    requests, replies, opening = sys.stdin.buffer, sys.stdout.buffer, pickle.load(sys.stdin.buffer)
    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError):
        opened, renderers = (
            functools.cache(lambda: stack.enter_context(open_pages(*opening))),
            dict[int, Any](),
        )

        def page(number: int) -> tuple[Page, bool]:
            whole = opened().render(number)
            renderers[number], image = whole.render, whole.image
            if not whole.render and (excess := math.prod(image.size) / MAX_PAGE_PIXELS) > 1:
                image = image.resize(scaled(image.size, excess**-0.5), Image.Resampling.BICUBIC)
            return replace(whole, image=image, render=None), bool(whole.render)

        def part(number: int, box: Box, size: Size) -> Any:
            if number not in renderers:  # an earlier process gave the page
                page(number)
            return renderers[number](box, size)

        actions: dict[str, Any] = {"count": lambda: opened().count, "page": page, "part": part}
        while True:
            name, *arguments = pickle.load(requests)
            try:
                reply = None, actions[name](*arguments)
            except Exception as error:
                reply = explain(error), None  # type: ignore[assignment]
            pickle.dump(reply, replies)
            replies.flush()
