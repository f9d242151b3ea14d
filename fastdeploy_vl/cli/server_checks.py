"""`doctor --engine fastdeploy` compares the server's logprobs with those of float32 on the CPU."""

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

# These bound the mean difference of a reply's logprobs. A wrong kernel is far above them.
_TOLERANCE_16_BITS = 0.15
_TOLERANCE_8_BITS = 0.25
_TOLERANCE_4_BITS = 1.0

_INVOICE = "Invoice 2041\nPaper, 12 boxes: 54.00\nInk, 3 bottles: 28.50\nTotal: 82.50"
_SCHEMA = {
    "type": "object",
    "properties": {"paid": {"type": "boolean"}},
    "required": ["paid"],
    "additionalProperties": False,
}


@dataclass
class Answer:
    """The server's reply to `messages`. `fault` says what went wrong, if anything did."""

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
    """Starts a server, prints a report on it, and tells whether it is healthy.

    `overrides` are the processor's options, which both the server and the reference get.
    """
    flags = list(flags)
    if overrides:
        flags += ["--mm-processor-kwargs", json.dumps(overrides)]
    if revision:
        flags += ["--revision", revision]
    version = check_fastdeploy()
    print_result(f"FastDeploy {version}: {shlex.join([model, *_without_keys(flags)])}")

    logs = Path(tempfile.mkdtemp(prefix="fastdeploy-vl-doctor-"))
    print_note(f"Starting the server, which logs to {logs}")
    try:
        worker, answers = _run_server(model, flags, environment, logs)
        healthy = _compare_with_cpu(model, revision, overrides, worker, answers)
    except FastDeployVLError as error:
        print_result(f"FAILED: {error}")
        healthy = False

    if healthy:
        shutil.rmtree(logs)
        print_result("server: ok")
    else:
        print_result(f"server: WRONG; its logs are in {logs}")
    return healthy


def _run_server(
    model: str, flags: Sequence[str], environment: Mapping[str, str], logs: Path
) -> tuple[WorkerSummary, dict[str, list[Answer]]]:
    """Runs the server for one round of requests. Returns its worker's summary and the answers by check."""
    with trial_server(model, [*flags, "--enable-logprob"], environment, logs) as client:
        worker = WorkerSummary.read(logs)
        if worker is None:
            raise FastDeployVLError("the server's worker has not loaded our plugin")
        print_result(f"worker: {worker}")
        answers = _ask_all(client, worker)
        if any(answer.fault for group in answers.values() for answer in group):
            print_result(f"last error: {last_error(logs)}")
    return worker, answers


def _compare_with_cpu(
    model: str,
    revision: str | None,
    overrides: Mapping[str, Any] | None,
    worker: WorkerSummary,
    answers: Mapping[str, Sequence[Answer]],
) -> bool:
    """Prints a line for each check, and tells whether all passed."""
    print_note("Computing the same on the CPU")
    tolerance = _tolerance(worker)
    with Predictor(
        model, revision=revision, device="cpu", dtype="float32", mm_processor_kwargs=overrides
    ) as reference:
        verdicts = [_report(name, group, reference, tolerance) for name, group in answers.items()]
    healthy = all(verdicts)
    if worker.quantization and not healthy:
        print_result("Quantizing can change a small model this much. To check the GPU, run this without it.")
    return healthy


def _ask_all(client: httpx.Client, worker: WorkerSummary) -> dict[str, list[Answer]]:
    """Sends the requests of every check, and returns the answers by the check's name."""
    page = _messages("Read the text, and describe it line by line.", (448, 336))
    batch = [
        _messages("Count from one to twenty."),
        _messages("What is the total, and what was bought?", (336, 504)),
        _messages(f"{_INVOICE}\nWrite a letter that asks for this to be paid."),
    ]
    answers = {
        "text": [_ask(client, _messages("Explain in three sentences why the sky is blue."))],
        "image": [_ask(client, page)],
    }
    with ThreadPoolExecutor(len(batch)) as pool:
        answers["batch"] = list(pool.map(lambda messages: _ask(client, messages), batch))
    if worker.prefix_cache:
        answers["prefix hit"] = [_ask_again(client, page)]
    answers["schema"] = [_ask_with_schema(client)]
    return answers


def _ask_again(client: httpx.Client, messages: Messages) -> Answer:
    """Repeats an earlier request, which must hit the prefix cache."""
    answer = _ask(client, messages)
    if not answer.fault and not answer.cached_tokens:
        answer.fault = "no token came from the cache"
    return answer


def _ask_with_schema(client: httpx.Client) -> Answer:
    """Asks for structured output, which must follow its schema."""
    response_format = {"type": "json_schema", "json_schema": {"name": "invoice", "schema": _SCHEMA}}
    messages = _messages(f"{_INVOICE}\nIs it paid?")
    answer = _ask(client, messages, response_format=response_format, max_tokens=160)
    if answer.fault:
        return answer
    without_spaces = "".join(answer.text.split())
    if not re.fullmatch(r'\{"paid":(true|false)\}', without_spaces):
        answer.fault = f"the reply does not follow it: {answer.text[:60]!r}"
    return answer


def _messages(question: str, page_size: tuple[int, int] | None = None) -> Messages:
    """Returns a user's turn. Given `page_size`, it also has an image of the invoice."""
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


def _report(name: str, answers: Sequence[Answer], reference: Predictor, tolerance: float) -> bool:
    """Prints the line of one check, and tells whether it passed."""
    for answer in answers:
        if answer.fault or not answer.token_ids or None in answer.logprobs:  # JSON has null for NaN.
            print_result(f"  {name:<12}WRONG  {answer.fault or 'the reply has no logprobs'}")
            return False
    differences = [_mean_difference(answer, reference) for answer in answers]
    passed = all(difference <= tolerance for difference in differences)
    verdict = "ok" if passed else "WRONG"
    token_count = sum(len(answer.token_ids) for answer in answers)
    print_result(
        f"  {name:<12}{verdict:<7}{token_count} logprobs differ by {max(differences):.4f}, "
        f"of {tolerance} allowed"
    )
    return passed


def _mean_difference(answer: Answer, reference: Predictor) -> float:
    """Returns how far the answer's logprobs lie from the reference's for the same tokens, on average."""
    reference_logprobs = reference.score(answer.messages, answer.token_ids)
    pairs = zip(answer.logprobs, reference_logprobs, strict=True)
    return statistics.fmean(abs(found - expected) for found, expected in pairs)


def _tolerance(worker: WorkerSummary) -> float:
    if not worker.quantization:
        return _TOLERANCE_16_BITS
    return _TOLERANCE_4_BITS if "4" in worker.quantization else _TOLERANCE_8_BITS


def _without_keys(flags: Sequence[str]) -> list[str]:
    """Returns the flags without `--api-key` and its value, so that they can be printed."""
    kept = []
    previous = ""
    for word in flags:
        if not word.startswith("--api-key") and previous != "--api-key":
            kept.append(word)
        previous = word
    return kept
