"""Lets the server use the engine from an event loop, and within its limits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.reply import Piece
from fastdeploy_vl.engine.engine import Engine, Job
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.builder import Caller
from fastdeploy_vl.inputs.messages import image_in, is_image_part
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import ServerLimits
from fastdeploy_vl.server.budget import Share

Result = TypeVar("Result")

# This is each pool's size. The threads mostly wait, so a slow host or a large image delays no other request.
_THREADS = 64


class Pieces:
    """The engine's output for a request's choices, as an asynchronous iterator."""

    def __init__(self, engine: Engine, choices: int, *, every_piece: bool) -> None:
        """Without `every_piece`, the event loop is woken only for last pieces."""
        self._engine = engine
        self._unfinished_choices = choices
        ready = asyncio.Event()
        self._ready = ready
        loop = asyncio.get_running_loop()

        def wake(last: bool) -> None:
            if (last or every_piece) and not ready.is_set():
                with contextlib.suppress(RuntimeError):  # The loop is closed.
                    loop.call_soon_threadsafe(ready.set)

        self.job = Job[Piece](wake)

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """Yields lists of (choice, piece). Each has all the pieces that came since the list before."""
        while self._unfinished_choices:
            await self._ready.wait()
            self._ready.clear()
            with _unavailable_if_stopped(self._engine):
                pieces = list(self.job.received())
            self._unfinished_choices -= sum(piece.reply is not None for _, piece in pieces)
            yield pieces


class Service:
    """The engine with the threads that do a request's blocking work. Only one event loop may call it."""

    def __init__(self, engine: Engine, access: ImageAccess, limits: ServerLimits) -> None:
        self.engine = engine
        self.limits = limits
        self._access = access
        self._fetch_threads = ThreadPoolExecutor(_THREADS, "fetch")
        self._image_threads = ThreadPoolExecutor(_THREADS, "check")

    def caller(self, cache_scope: bytes) -> Caller:
        return Caller(self._access, self.limits.max_image_pixels, cache_scope)

    async def run(self, work: Callable[[], Result], *, with_images: bool = False) -> Result:
        """Runs `work` on another thread. Images have a pool of their own, so no text waits behind them."""
        threads = self._image_threads if with_images else None
        with _unavailable_if_stopped(self.engine):
            return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def fetch_images(self, parts: Sequence[dict[str, Any]], held: Share) -> None:
        """Replaces paths and URLs by their bytes, which count towards `held`."""
        self.limits.check_image_count(len(parts))
        for number, part in enumerate(parts, 1):
            url = image_in(part)
            if not isinstance(url, str) or _is_data_url(url):
                continue
            try:
                data = await asyncio.get_running_loop().run_in_executor(
                    self._fetch_threads, self._access.fetch, url, self.limits.max_body_bytes
                )
            except InputError as error:
                raise InputError(f"image {number}: {error}") from None
            held.take(len(data))
            part.update(type="image", image=data)


def image_parts(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the messages' image parts. It skips what is malformed, which the engine rejects later."""
    parts = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            parts += [part for part in content if is_image_part(part)]
    return parts


def _is_data_url(url: str) -> bool:
    return url[: len("data:")].lower() == "data:"


@contextlib.contextmanager
def _unavailable_if_stopped(engine: Engine) -> Iterator[None]:
    """Turns an error into a 503 if the engine has stopped."""
    try:
        yield
    except FastDeployVLError as error:
        if engine.stopped:
            raise ApiError(503, str(error)) from None
        raise
