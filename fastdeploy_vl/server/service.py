"""The engine as the server uses it: from an event loop, and within limits."""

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

_THREADS = 64  # they mostly wait, so a slow host or a large image holds up no other request


class Pieces:
    """What the engine gives for a request's choices, as it comes."""

    def __init__(self, engine: Engine, choices: int, *, every_piece: bool) -> None:
        self._engine, self._open = engine, choices
        self._ready = ready = asyncio.Event()
        loop = asyncio.get_running_loop()

        def wake(last: bool) -> None:
            if (last or every_piece) and not ready.is_set():
                with contextlib.suppress(RuntimeError):  # the loop is closed
                    loop.call_soon_threadsafe(ready.set)

        self.job = Job[Piece](wake)

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """Lists of (choice, piece): all that came since the last one."""
        while self._open:
            await self._ready.wait()
            self._ready.clear()
            with _engine_errors(self._engine):
                pieces = list(self.job.received())
            self._open -= sum(piece.reply is not None for _, piece in pieces)
            yield pieces


class Service:
    """Its methods belong to one event loop."""

    def __init__(self, engine: Engine, access: ImageAccess, limits: ServerLimits) -> None:
        self.engine, self.limits, self._access = engine, limits, access
        self._fetching, self._checking = (ThreadPoolExecutor(_THREADS, name) for name in ("fetch", "check"))

    def caller(self, cache_scope: bytes) -> Caller:
        return Caller(self._access, self.limits.max_image_pixels, cache_scope)

    async def run(self, work: Callable[[], Result], *, with_images: bool = False) -> Result:
        """On another thread. No text waits behind images."""
        with _engine_errors(self.engine):
            return await asyncio.get_running_loop().run_in_executor(
                self._checking if with_images else None, work
            )

    async def fetch_images(self, parts: Sequence[dict[str, Any]], held: Share) -> None:
        """Replaces paths and URLs by their bytes, which count towards `held`."""
        self.limits.check_image_count(len(parts))
        for number, part in enumerate(parts, 1):
            if not isinstance(url := image_in(part), str) or url[:5].lower() == "data:":
                continue
            try:
                data = await asyncio.get_running_loop().run_in_executor(
                    self._fetching, self._access.fetch, url, self.limits.max_body_bytes
                )
            except InputError as error:
                raise InputError(f"image {number}: {error}") from None
            held.take(len(data))
            part.update(type="image", image=data)


def image_parts(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The engine checks the messages' form later."""
    lists = [content for message in messages if isinstance(content := message.get("content"), list)]
    return [part for content in lists for part in content if is_image_part(part)]


@contextlib.contextmanager
def _engine_errors(engine: Engine) -> Iterator[None]:
    try:
        yield
    except FastDeployVLError as error:
        if engine.stopped:
            raise ApiError(503, str(error)) from None
        raise
