"""The engine as the server uses it: from an event loop, and within limits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.reply import Piece
from fastdeploy_vl.engine.engine import Engine, Job
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.builder import Caller
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import ServerLimits
from fastdeploy_vl.server.budget import Share
from fastdeploy_vl.server.protocol import ChatRequest

_THREADS = 64  # they mostly wait, so a slow host or a large image holds up no other request


class Pieces:
    """What the engine gives for a request's choices, as it comes."""

    def __init__(self, engine: Engine, choices: int, *, every_piece: bool) -> None:
        self._engine, self._open, self.prompt_tokens = engine, choices, 0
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

    @contextlib.asynccontextmanager
    async def completing(self, chat: ChatRequest, held: Share, cache_scope: bytes) -> AsyncIterator[Pieces]:
        """Queues the choices, and cancels them on leaving. The images' files count towards `held`."""
        engine, images = self.engine, _image_parts(chat)
        self.limits.check_image_count(len(images))
        for number, part in enumerate(images, 1):
            await self._fetch(part, number, held)
        pieces = Pieces(engine, chat.n, every_piece=chat.stream)

        def submit() -> None:
            params, caller = chat.params(), Caller(self._access, self.limits.max_image_pixels, cache_scope)
            prompt = engine.prepare(chat.messages, chat.mm_processor_kwargs, caller)
            pieces.prompt_tokens = len(prompt.token_ids)
            for part in images:
                part.clear()  # or a waiting request would hold its images twice
            if chat.logprobs:
                engine.processor.token_bytes(0)  # slow at first, so not left to the event loop
            engine.submit(prompt, params, chat.n, pieces.job)

        try:
            with _engine_errors(engine):
                await asyncio.get_running_loop().run_in_executor(self._checking if images else None, submit)
            yield pieces
        finally:
            pieces.job.cancel()

    async def _fetch(self, part: dict[str, Any], number: int, held: Share) -> None:
        """Replaces a path or URL by its bytes, unless they are in the body."""
        url = part.get(part["type"])
        url = url.get("url") if isinstance(url, dict) else url
        if not isinstance(url, str) or url[:5].lower() == "data:":
            return
        try:
            data = await asyncio.get_running_loop().run_in_executor(
                self._fetching, self._access.fetch, url, self.limits.max_body_bytes
            )
        except InputError as error:
            raise InputError(f"image {number}: {error}") from None
        held.take(len(data))
        part.update(type="image", image=data)


def _image_parts(chat: ChatRequest) -> list[dict[str, Any]]:
    """The engine checks the messages' form later."""
    lists = [content for message in chat.messages if isinstance(content := message.get("content"), list)]
    parts = [part for content in lists for part in content if isinstance(part, dict)]
    return [part for part in parts if part.get("type") in ("image", "image_url")]


@contextlib.contextmanager
def _engine_errors(engine: Engine) -> Iterator[None]:
    try:
        yield
    except FastDeployVLError as error:
        if engine.stopped:
            raise ApiError(503, str(error)) from None
        raise
