"""Runs a file in OpenAI's batch format through the server's routes, without HTTP."""

import asyncio
import contextlib
import hashlib
import io
import json
import os
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic_core

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.progress import progress_bar
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.engine.engine import Engine, EngineOptions
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.protocol.body import load_object, too_large
from fastdeploy_vl.protocol.entrance import Visit
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import ServerLimits
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.server.api import Api
from fastdeploy_vl.server.batch_results import Results, claimed_file
from fastdeploy_vl.server.budget import HELD_UNIT, Budget
from fastdeploy_vl.server.call import Call, Route
from fastdeploy_vl.server.service import Service

_IMAGE_KEYS = ("url", "image_url", "image", "images", "path")
_OPEN_BYTES = 128 << 20  # of the lines that are with the model at once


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
    """Counts the lines that were `answered`, `reused` or `failed`, and other answers that were `kept`."""
    tuning, output = EngineOptions(**options), Path(os.path.realpath(output))
    names = ServedNames(served_model_name or [model], list(tuning.lora_modules or ()), not served_model_name)
    with contextlib.ExitStack() as stack:
        try:
            lines = stack.enter_context(source.open("rb"))
        except OSError as error:
            raise InputError(f"cannot read {source}: {error.strerror}") from None
        if os.path.exists(output) and output.samefile(source):
            raise InputError(f"{output} is the input: name another file")
        file = stack.enter_context(claimed_file(output))
        engine = stack.enter_context(contextlib.closing(Engine(model, tuning)))
        index = stack.enter_context(contextlib.closing(sqlite3.connect("")))  # a temporary file
        digest = _digest([engine.identity(), engine.dtype, engine.image_options.model_dump(mode="json")])
        results = Results(output, file, index, digest)
        advance = stack.enter_context(progress_bar(f"Answering {source}", os.fstat(lines.fileno()).st_size))
        batch = _Batch(Api(Service(engine, access, limits), names), access, results, report)
        asyncio.run(batch.run(_lines(lines, limits.max_body_bytes), advance))
        return batch.counts + Counter(kept=results.finish())


class _Batch:
    def __init__(
        self, api: Api, access: ImageAccess, results: Results, report: Callable[[str], None]
    ) -> None:
        self._access = access
        self._api, self._results, self._report, self.counts = api, results, report, Counter[str]()

    async def run(self, lines: Iterator[bytes], advance: Callable[[float], None]) -> None:
        """Keeps the engine's queue filled, and no more."""
        sizes: dict[asyncio.Task[None], int] = {}

        async def wait_for(most_lines: int) -> None:
            while len(sizes) > most_lines or sum(sizes.values()) > _OPEN_BYTES:
                for task in (await asyncio.wait(sizes, return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
                    advance(sizes.pop(task))

        for number, line in enumerate(lines, 1):
            if line.strip():
                sizes[asyncio.create_task(self._answer(number, line))] = len(line)
                await wait_for(2 * self._api.service.engine.max_num_seqs)
        await wait_for(0)

    async def _answer(self, number: int, line: bytes) -> None:
        service, custom_id, status, failure = self._api.service, None, 200, None
        result_id, same_question = self._results.id_for(_digest(number)), None
        try:
            if len(line) > service.limits.max_body_bytes:
                raise too_large(service.limits.max_body_bytes)
            entry = load_object(line)
            if not isinstance(given := entry.get("custom_id"), str):
                raise InputError(f"custom_id must be a string, not {brief(given)}")
            if (first := self._results.claim(custom_id := given, number)) != number:
                raise InputError(f"line {first} has the custom_id {brief(custom_id)} already")
            route = self._route(entry)
            request = route.body.parse(pydantic_core.to_json(entry["body"]))
            question, files = _digest([entry["url"], entry["body"]]), list(_local_files(entry["body"]))
            same_question = self._results.id_for(question)
            del entry, line
            _, lora = self._api.names.resolve(request.model, request.lora_path)
            contents = await service.run(lambda: list(map(self._content, files))) if files else []
            causes = [service.engine.identity(lora), contents]
            result_id, id_if_cut = (
                self._results.id_for(question, _digest(lora), _digest(each))
                for each in (causes, [*causes, service.engine.max_model_len])
            )
            if any(self._results.reuse(number, custom_id, each) for each in (result_id, id_if_cut)):
                self.counts["reused"] += 1
                return
            same_adapter = self._results.id_for(question, _digest(lora))
            if self._results.has(custom_id, same_question) and not self._results.has(custom_id, same_adapter):
                raise InputError("--lora-modules was different when this was answered")
            places, held = (
                Budget(service.limits.max_concurrency, "choices"),
                Budget(service.limits.most_held_bytes, HELD_UNIT),
            )
            with places.share() as place, held.share() as share:
                body = await route.answer(request, Call(Visit(result_id), place, share))
            if any(choice["finish_reason"] == "length" for choice in (body or {}).get("choices", ())):
                result_id = id_if_cut
        except Exception as error:
            if service.engine.stopped:
                raise FastDeployVLError(service.engine.stopped) from None
            refusal = ApiError.of(error)
            status, body = refusal.status, refusal.body()
            error_fields = body["error"]
            failure = {
                "code": error_fields["code"] or error_fields["type"],
                "message": error_fields["message"],
                "line": number,
            }
            kept = (
                custom_id is not None
                and same_question
                and self._results.reuse(number, custom_id, same_question)
            )
            self._report(f"line {number}: {refusal}" + ("; its earlier answer is kept" if kept else ""))
            if kept:
                self.counts["failed"] += 1
                return
        response = {"status_code": status, "request_id": result_id, "body": body}
        self._results.add(
            number, {"id": result_id, "custom_id": custom_id, "response": response, "error": failure}
        )
        self.counts["failed" if failure else "answered"] += 1

    def _content(self, file: str) -> str:
        with contextlib.suppress(InputError):  # the route says what is wrong
            return hashlib.sha256(self._access.fetch(file)).hexdigest()
        return ""

    def _route(self, entry: Mapping[str, Any]) -> Route:
        if (method := entry.get("method", "POST")) != "POST":
            raise InputError(f"the method must be POST, not {brief(method)}")
        if not isinstance(url := entry.get("url"), str) or url not in self._api.routes:
            raise ApiError(404, f"the url must be one of {', '.join(self._api.routes)}, not {brief(url)}")
        if not isinstance(entry.get("body"), dict):
            raise InputError(f"the body must be a JSON object, not {brief(entry.get('body'))}")
        return self._api.routes[url]


def _local_files(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, str) and key in _IMAGE_KEYS and not re.match(r"(?i)\s*(data|https?):", value):
        yield value
    elif isinstance(value, dict | list):
        for name, member in value.items() if isinstance(value, dict) else ((key, each) for each in value):
            yield from _local_files(member, name)


def _lines(file: io.BufferedReader, most: int) -> Iterator[bytes]:
    """In UTF-8, however the file was saved. An overlong one is cut, but stays above `most` bytes."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    text = io.TextIOWrapper(file, encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    while line := (rest := text.readline(most + 1)):
        while rest and not rest.endswith("\n"):
            rest = text.readline(most)
        yield line.encode(errors="surrogateescape")


def _digest(value: object) -> str:
    """The order of keys counts, as it does in a schema."""
    return hashlib.sha256(pydantic_core.to_json(value)).hexdigest()
