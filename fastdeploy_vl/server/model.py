"""The predictor as the server uses it: from an event loop, and within limits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.reply import Piece
from fastdeploy_vl.engine.engine import Engine
from fastdeploy_vl.engine.tasks import Generation
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.inputs.vocabulary import token_bytes
from fastdeploy_vl.predictor import Predictor
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import ServerLimits
from fastdeploy_vl.server.budget import Budget, Share
from fastdeploy_vl.server.protocol import ChatRequest

_DOWNLOADS = 64  # at once; they mostly wait, so a slow host holds up no decoding


class Pieces:
    """What the engine emits for a request's choices, as it comes."""

    def __init__(self, engine: Engine, choices: Sequence[Generation], *, every_piece: bool) -> None:
        self.prompt_tokens = len(choices[0].prompt.token_ids)
        self._engine, self._open = engine, dict(enumerate(choices))
        self._ready = ready = asyncio.Event()
        loop = asyncio.get_running_loop()

        def wake(last: bool) -> None:
            if (last or every_piece) and not ready.is_set():
                with contextlib.suppress(RuntimeError):  # the loop is closed
                    loop.call_soon_threadsafe(ready.set)

        for choice in choices:
            choice.listener = wake

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """Lists of (choice, piece): all that came since the last one."""
        while self._open:
            await self._ready.wait()
            self._ready.clear()
            with _engine_errors(self._engine):
                pieces = [(index, piece) for index, one in self._open.items() for piece in one.received()]
            for index, piece in pieces:
                if piece.reply:
                    del self._open[index]
            yield pieces


class ServedModel(Predictor):
    """The asynchronous methods belong to one event loop."""

    def __init__(self, model: str, access: ImageAccess, limits: ServerLimits, **options: Any) -> None:
        super().__init__(model, **options)
        self.limits, self._access = limits, access
        self._processor.access = access
        self._processor.limit_pixels(limits.max_image_pixels)
        self.token_bytes: Callable[[int], bytes] = token_bytes(self._processor.tokenizer)
        self._downloads = ThreadPoolExecutor(_DOWNLOADS, "download")
        self._decoders = ThreadPoolExecutor(min(max(host.usable_cores(), 4), 16), "image")
        self._pixels = Budget(limits.held_bytes // 2, "bytes")
        self._turns = asyncio.Semaphore(2 * self._max_num_seqs)

    @property
    def engine(self) -> Engine:
        return self._engine

    @contextlib.asynccontextmanager
    async def completing(self, chat: ChatRequest, held: Share) -> AsyncIterator[Pieces]:
        """Queues the choices, and cancels those that are open on leaving. Downloads count towards `held`."""
        each, images = chat.params(), _image_parts(chat)
        self.limits.check_image_count(len(images))
        for number, part in enumerate(images, 1):
            await self._fetch(part, number, held)
        async with contextlib.AsyncExitStack() as stack:
            choices = await self._choices(chat, each, bool(images))
            size = _pixel_bytes(choices[0].prompt)
            if not stack.enter_context(self._pixels.share()).try_take(size):
                # It is known to be good. Its pixels are made again once it is nearer the front.
                choices.clear()
                await stack.enter_async_context(self._turns)
                choices = await self._choices(chat, each, True)
            pieces = Pieces(self._engine, choices, every_piece=chat.stream)
            for choice in choices:
                stack.callback(choice.cancel)
                with _engine_errors(self._engine):
                    self._engine.submit(choice)
            yield pieces

    async def _fetch(self, part: dict[str, Any], number: int, held: Share) -> None:
        """Replaces a download's URL by its bytes."""
        url = part.get(part["type"])
        url = url.get("url") if isinstance(url, dict) else url
        if not (isinstance(url, str) and url[:6].lower().startswith(("http:", "https:"))):
            return
        try:
            data = await asyncio.get_running_loop().run_in_executor(
                self._downloads, self._access.fetch, url, self.limits.max_body_bytes
            )
        except InputError as error:
            raise InputError(f"image {number}: {error}") from None
        held.take(len(data))
        part.update(type="image", image=data)

    async def _choices(self, chat: ChatRequest, each: list[SamplingParams], images: bool) -> list[Generation]:
        def prepare() -> list[Generation]:
            prompt = self._chat_prompt(chat.messages, chat.mm_processor_kwargs)
            return [self._generation(prompt, params) for params in each]

        return await asyncio.get_running_loop().run_in_executor(self._decoders if images else None, prepare)


def _image_parts(chat: ChatRequest) -> list[dict[str, Any]]:
    """The predictor checks the messages' form later."""
    lists = [content for message in chat.messages if isinstance(content := message.get("content"), list)]
    parts = [part for content in lists for part in content if isinstance(part, dict)]
    return [part for part in parts if part.get("type") in ("image", "image_url")]


def _pixel_bytes(prompt: Prompt) -> int:
    return sum(array.nbytes for image in prompt.images for array in image.inputs.values())


@contextlib.contextmanager
def _engine_errors(engine: Engine) -> Iterator[None]:
    try:
        yield
    except FastDeployVLError as error:
        if engine.stopped:
            raise ApiError(503, str(error)) from None
        raise
