"""Runs a file in OpenAI's batch format through the server's routes, without HTTP.

A run resumes from its output file. A line's "question" is its URL and body, and an "earlier" answer is one
that a previous run wrote for the same custom_id and question.
"""

import asyncio
import contextlib
import hashlib
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic_core

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.progress import progress_bar
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.engine.engine import Engine, EngineOptions
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.protocol.entrance import Visit
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import ServerLimits
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.server.api import Api
from fastdeploy_vl.server.batch_file import OutputFile, StorageError
from fastdeploy_vl.server.batch_input import load_entry, local_images, open_input, read_lines, route_of
from fastdeploy_vl.server.batch_pages import (
    describe_failures,
    failed_pages,
    failure_of,
    fill_failed_pages,
    loses_pages,
)
from fastdeploy_vl.server.batch_results import Earlier, Result, ResultId, Results, digest
from fastdeploy_vl.server.budget import HELD_UNIT, Budget
from fastdeploy_vl.server.call import Call, Route
from fastdeploy_vl.server.replies import Json
from fastdeploy_vl.server.service import Service

# A line is open from when it is read until it has its result.
_MAX_OPEN_BYTES = 128 << 20  # No further line is read while the open ones have more bytes than this.
_OPEN_LINES_PER_SEQUENCE = 2  # One line runs, and one is ready to take its place.


def run_batch(
    model: str,
    source: Path,
    output: Path,
    access: ImageAccess,
    limits: ServerLimits,
    options: Mapping[str, Any],
    served_model_name: Sequence[str],
    report: Callable[[str], None],
) -> Counter[str]:
    """Answers the lines of `source` into `output`, and gives `report` a message for each that fails.

    Returns how many lines were `answered`, `reused` from an earlier run, or `failed`. `kept` counts the
    earlier answers that no line has used or replaced, and that stay at the end of the output.
    """
    engine_options = EngineOptions(**options)
    adapters = list(engine_options.lora_modules or ())
    names = ServedNames(served_model_name or [model], adapters, any_name=not served_model_name)
    output = Path(os.path.realpath(output))
    with contextlib.ExitStack() as stack:
        input_file = stack.enter_context(open_input(source))
        if os.path.exists(output) and output.samefile(source):
            raise InputError(f"{output} is the input: name another file")
        output_file = stack.enter_context(contextlib.closing(OutputFile(output)))
        engine = stack.enter_context(contextlib.closing(Engine(model, engine_options)))
        index = stack.enter_context(contextlib.closing(sqlite3.connect("")))  # "" means a temporary file.
        model_digest = digest([engine.identity(), engine.dtype, engine.image_options.model_dump(mode="json")])
        results = Results(output_file, index, model_digest)

        input_bytes = os.fstat(input_file.fileno()).st_size
        advance = stack.enter_context(progress_bar(f"Answering {source}", input_bytes))
        api = Api(Service(engine, access, limits), names)
        batch = _Batch(api, access, results, report)
        asyncio.run(batch.run(read_lines(input_file, limits.max_body_bytes), advance))
        kept = results.finish()
        return batch.counts + Counter(kept=kept)


@dataclass
class _Line:
    """Holds what is known of an input line. A line that fails early has only the first of these."""

    number: int
    custom_id: str | None = None
    question: str = ""  # This is the digest of its URL and body.
    earlier: Earlier | None = None  # This answers the same question under the same custom_id.


@dataclass(frozen=True)
class _Request:
    """Holds what a well-formed line asks for."""

    route: Route
    body: Any  # This is an instance of the route's class of requests.
    local_images: list[str]


class _Batch:
    """Answers lines, and decides between each outcome and what an earlier run has answered."""

    def __init__(
        self, api: Api, access: ImageAccess, results: Results, report: Callable[[str], None]
    ) -> None:
        self.counts = Counter[str]()
        self._api = api
        self._service = api.service
        self._access = access
        self._results = results
        self._report = report

    async def run(self, lines: Iterator[bytes], advance: Callable[[float], None]) -> None:
        """Answers all lines. It reads only so far ahead that the engine's queue stays filled."""
        max_open_lines = _OPEN_LINES_PER_SEQUENCE * self._service.engine.max_num_seqs
        open_sizes: dict[asyncio.Task[None], int] = {}

        async def wait_until_at_most(open_lines: int) -> None:
            while len(open_sizes) > open_lines or sum(open_sizes.values()) > _MAX_OPEN_BYTES:
                done, _ = await asyncio.wait(open_sizes, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
                    advance(open_sizes.pop(task))

        try:
            for number, data in enumerate(lines, 1):
                if data.strip():
                    task = asyncio.create_task(self._handle(_Line(number), data))
                    open_sizes[task] = len(data)
                    await wait_until_at_most(max_open_lines)
            await wait_until_at_most(0)
        finally:
            # What ends the run fails other lines too, and asyncio would log each error that nobody took.
            for task in open_sizes:
                task.cancel()
            await asyncio.gather(*open_sizes, return_exceptions=True)

    async def _handle(self, line: _Line, data: bytes) -> None:
        """Gives the line its result. Raises only if the whole run must end."""
        try:
            request = self._parse(line, data)
            del data  # Otherwise a waiting line would hold its images twice.
            await self._answer(line, request)
        except StorageError:
            raise
        except Exception as error:
            if self._service.engine.stopped:
                raise FastDeployVLError(self._service.engine.stopped) from None
            self._record_error(line, ApiError.of(error))

    def _parse(self, line: _Line, data: bytes) -> _Request:
        """Checks a line, and fills in `line` as far as it gets."""
        entry = load_entry(data, self._service.limits.max_body_bytes)
        custom_id = entry["custom_id"]
        line.custom_id = custom_id
        first_number = self._results.claim(custom_id, line.number)
        if first_number != line.number:
            raise InputError(f"line {first_number} has the custom_id {brief(custom_id)} already")
        line.question = digest([entry.get("url"), entry.get("body")])
        line.earlier = self._results.find_earlier(custom_id, line.question)
        route = route_of(entry, self._api.routes)
        body = route.body.parse(pydantic_core.to_json(entry["body"]))
        return _Request(route, body, list(local_images(entry["body"])))

    async def _answer(self, line: _Line, request: _Request) -> None:
        """Reuses the earlier answer if it is complete and still valid, and otherwise asks the model."""
        result_id, id_if_cut = await self._result_ids(line, request)
        earlier = line.earlier
        if earlier and earlier.complete and earlier.id in (result_id, id_if_cut):
            self._results.reuse(line.number, earlier)
            self.counts["reused"] += 1
            return
        if earlier and earlier.id.adapter != result_id.adapter:
            raise InputError("--lora-modules was different when this was answered")

        reply = await self._ask(request, result_id)
        if earlier and failed_pages(reply):
            reply = self._with_earlier_pages(reply, result_id, request, earlier)
        if any(choice["finish_reason"] == "length" for choice in reply.get("choices", ())):
            result_id = id_if_cut
        self._record_reply(line, result_id, reply)

    async def _result_ids(self, line: _Line, request: _Request) -> tuple[ResultId, ResultId]:
        """Returns the id for a reply that ends by itself, and the id for one that is cut off.

        Only the second covers `max_model_len`, so a run with another one asks again for cut replies alone.
        """
        engine = self._service.engine
        _, adapter = self._api.names.resolve(request.body.model, request.body.lora_path)
        image_hashes = []
        if request.local_images:
            image_hashes = await self._service.run(lambda: list(map(self._hash_image, request.local_images)))
        inputs = [engine.identity(adapter), image_hashes]
        shared_parts = (self._results.model_digest, line.question, digest(adapter))
        result_id = ResultId(*shared_parts, digest(inputs))
        id_if_cut = ResultId(*shared_parts, digest([*inputs, engine.max_model_len]))
        return result_id, id_if_cut

    def _hash_image(self, location: str) -> str:
        try:
            return hashlib.sha256(self._access.fetch(location)).hexdigest()
        except InputError:
            return ""  # The route will say what is wrong.

    async def _ask(self, request: _Request, result_id: ResultId) -> Json:
        """Calls the route. Each line has budgets of its own, so none is refused for a full queue."""
        limits = self._service.limits
        places = Budget(limits.max_concurrency, "choices")
        held_bytes = Budget(limits.max_held_bytes, HELD_UNIT)
        with places.share() as place, held_bytes.share() as held:
            reply = await request.route.answer(request.body, Call(Visit(str(result_id)), place, held))
        return reply or {}

    def _with_earlier_pages(
        self, reply: Json, result_id: ResultId, request: _Request, earlier: Earlier
    ) -> Json:
        """Returns a document that lacks no page which the earlier answer has, or raises to keep that one."""
        earlier_reply = self._results.body_of(earlier)
        if not loses_pages(reply, earlier_reply):
            return reply
        if earlier.id != result_id:  # The adapter's weights have changed, so the pages must not be mixed.
            raise InputError(describe_failures(reply))
        return fill_failed_pages(reply, earlier_reply, headers_footers=request.body.headers_footers)

    def _record_reply(self, line: _Line, result_id: ResultId, reply: Json) -> None:
        """Writes a reply. A document whose pages or fields failed is a failed line that keeps the rest."""
        failure = None
        if partial_failure := failure_of(reply):
            code, message = partial_failure
            failure = {"code": code, "message": message, "line": line.number}
        result = Result.of(result_id, line.custom_id, 200, reply, failure)
        self._results.add(line.number, result, line.earlier)
        if failure:
            self._count_failure(line, message)
        else:
            self.counts["answered"] += 1

    def _record_error(self, line: _Line, error: ApiError) -> None:
        """Writes an error, unless an earlier answer to the same question can stay in the line's place."""
        if line.earlier:
            self._results.reuse(line.number, line.earlier)
            self._count_failure(line, f"{error}; its earlier answer is kept")
            return
        body = error.body()
        fields = body["error"]
        failure = {
            "code": fields["code"] or fields["type"],
            "message": fields["message"],
            "line": line.number,
        }
        result_id = ResultId(self._results.model_digest, digest(line.number))
        self._results.add(line.number, Result.of(result_id, line.custom_id, error.status, body, failure))
        self._count_failure(line, str(error))

    def _count_failure(self, line: _Line, message: str) -> None:
        if line.custom_id is not None:
            self._results.note_failure(line.custom_id)
        self.counts["failed"] += 1
        self._report(f"line {line.number}: {message}")
