"""`doctor --engine fastdeploy`: the server's logprobs, against those of float32 on the CPU."""

import json
import re
import shlex
import shutil
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
from PIL import Image, ImageDraw

from fastdeploy_vl.cli.terminal import print_note, print_result
from fastdeploy_vl.cli.trial_server import last_error, trial_server
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.documents.backends.wire import data_url
from fastdeploy_vl.inputs.messages import Messages
from fastdeploy_vl.plugin.installation import check_fastdeploy
from fastdeploy_vl.plugin.summary import WorkerSummary
from fastdeploy_vl.predictor import Predictor

# For the mean difference of a reply's logprobs. A wrong kernel is far above them.
LIMIT_16_BITS, LIMIT_8_BITS, LIMIT_4_BITS = 0.15, 0.25, 1.0

_INVOICE = "Invoice 2041\nPaper, 12 boxes: 54.00\nInk, 3 bottles: 28.50\nTotal: 82.50"
_SCHEMA = {
    "type": "object",
    "properties": {"paid": {"type": "boolean"}},
    "required": ["paid"],
    "additionalProperties": False,
}


@dataclass
class Answer:
    messages: Messages
    fault: str | None = None
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0


def check_server(
    model: str,
    revision: str | None,
    flags: Sequence[str],
    overrides: Mapping[str, Any] | None,
    environment: Mapping[str, str],
) -> bool:
    """Prints the report. `overrides` are the processor's, for both sides."""
    flags = [*flags, *(["--mm-processor-kwargs", json.dumps(overrides)] if overrides else [])]
    flags += ["--revision", revision] if revision else []
    print_result(f"FastDeploy {check_fastdeploy()}: {shlex.join([model, *_without_keys(flags)])}")
    logs, healthy = Path(tempfile.mkdtemp(prefix="fastdeploy-vl-doctor-")), False
    print_note(f"Starting the server, which logs to {logs}")
    try:
        with trial_server(model, [*flags, "--enable-logprob"], environment, logs) as client:
            if (worker := WorkerSummary.read(logs)) is None:
                raise FastDeployVLError("the server's worker has not loaded our plugin")
            print_result(f"worker: {worker}")
            answers = _ask_all(client, worker)
            if any(answer.fault for group in answers.values() for answer in group):
                print_result(f"last error: {last_error(logs)}")
        print_note("Computing the same on the CPU")
        with Predictor(
            model, revision=revision, device="cpu", dtype="float32", mm_processor_kwargs=overrides
        ) as reference:
            verdicts = [_report(name, group, reference, _limit(worker)) for name, group in answers.items()]
        healthy = all(verdicts)
        if worker.quantization and not healthy:
            print_result(
                "Quantizing can change a small model this much. To check the GPU, run this without it."
            )
    except FastDeployVLError as error:
        print_result(f"FAILED: {error}")
    if healthy:
        shutil.rmtree(logs)
    print_result("server: ok" if healthy else f"server: WRONG; its logs are in {logs}")
    return healthy


def _ask_all(client: httpx.Client, worker: WorkerSummary) -> dict[str, list[Answer]]:
    page = _asking("Read the text, and describe it line by line.", (448, 336))
    batch = [
        _asking("Count from one to twenty."),
        _asking("What is the total, and what was bought?", (336, 504)),
        _asking(f"{_INVOICE}\nWrite a letter that asks for this to be paid."),
    ]
    answers = {
        "text": [_ask(client, _asking("Explain in three sentences why the sky is blue."))],
        "image": [_ask(client, page)],
    }
    with ThreadPoolExecutor(len(batch)) as pool:
        answers["batch"] = list(pool.map(lambda messages: _ask(client, messages), batch))
    if worker.prefix_cache:
        answers["prefix hit"] = [again := _ask(client, page)]
        if not again.fault and not again.cached_tokens:
            again.fault = "no token came from the cache"
    wanted = {"type": "json_schema", "json_schema": {"name": "invoice", "schema": _SCHEMA}}
    answer = _ask(client, _asking(f"{_INVOICE}\nIs it paid?"), response_format=wanted, max_tokens=160)
    if not answer.fault and not re.fullmatch(r'\{"paid":(true|false)\}', "".join(answer.text.split())):
        answer.fault = f"the reply does not follow it: {answer.text[:60]!r}"
    return answers | {"schema": [answer]}


def _asking(question: str, page_size: tuple[int, int] | None = None) -> Messages:
    content: list[dict[str, Any]] = [{"type": "text", "text": question}]
    if page_size:
        page = Image.new("RGB", page_size, "white")
        ImageDraw.Draw(page).multiline_text((20, 20), _INVOICE, "black", font_size=24, spacing=24)
        content.insert(0, {"type": "image_url", "image_url": {"url": data_url(page)}})
    return [{"role": "user", "content": content}]


def _ask(client: httpx.Client, messages: Messages, **fields: Any) -> Answer:
    body = {"temperature": 0, "min_tokens": 1, "max_tokens": 24, "logprobs": True, "return_token_ids": True}
    try:
        response = client.post("/v1/chat/completions", json=body | fields | {"messages": messages})
    except httpx.TransportError as error:
        return Answer(messages, fault=f"no answer ({type(error).__name__})")
    if not response.is_success:
        return Answer(messages, fault=f"status {response.status_code}: {response.text[:200]}")
    reply = response.json()
    (choice,) = reply["choices"]
    return Answer(
        messages,
        text=choice["message"]["content"],
        token_ids=choice["message"]["completion_token_ids"],
        logprobs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
        cached_tokens=reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


def _report(name: str, answers: Sequence[Answer], reference: Predictor, limit: float) -> bool:
    for answer in answers:
        if answer.fault or not answer.token_ids or None in answer.logprobs:  # JSON has null for NaN
            print_result(f"  {name:<12}WRONG  {answer.fault or 'the reply has no logprobs'}")
            return False
    means = []
    for answer in answers:
        pairs = zip(answer.logprobs, reference.score(answer.messages, answer.token_ids), strict=True)
        means.append(statistics.fmean(abs(found - expected) for found, expected in pairs))
    agreed, tokens = all(mean <= limit for mean in means), sum(len(answer.token_ids) for answer in answers)
    verdict = "ok" if agreed else "WRONG"
    print_result(f"  {name:<12}{verdict:<7}{tokens} logprobs differ by {max(means):.4f}, of {limit} allowed")
    return agreed


def _limit(worker: WorkerSummary) -> float:
    if not worker.quantization:
        return LIMIT_16_BITS
    return LIMIT_4_BITS if "4" in worker.quantization else LIMIT_8_BITS


def _without_keys(flags: Sequence[str]) -> list[str]:
    previous = ["", *flags]
    return [
        flag
        for flag, before in zip(flags, previous, strict=False)
        if not flag.startswith("--api-key") and before != "--api-key"
    ]
