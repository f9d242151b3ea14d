"""Lets the engines take turns, sample by sample, so that a machine's changing speed meets them all alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, Protocol

from tools.benchmark.job import Job, Point

_SETTLE_S = 0.25  # OpenMP's threads spin for up to 0.2 s after their last work.
_WARM_UP_TOKENS = 2

Result = dict[str, Any]


class EngineFailedError(Exception):
    pass


class Worker(Protocol):
    """The process that holds one engine, such as a `launch.Process`."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `Session` in worker.py. It raises `EngineFailedError` if the engine fails."""


def measure(workers: Sequence[Worker], job: Job) -> list[Result]:
    """Returns each engine's figures by name. One that fails has only an `error`, and the others go on.

    A repeated figure, such as `ttft_s` (the seconds to the first token), is the median of its values in
    `samples`. `scaling` has a row of figures for each value on each axis of `job.scaling`.
    """
    results: list[Result] = [{"samples": {}, "scaling": []} for _ in workers]

    def take_turns(act: Callable[..., None], *arguments: Any) -> None:
        """Calls `act` with each engine that has not failed, its result, and the arguments."""
        for index, worker in enumerate(workers):
            if "error" in results[index]:
                continue
            try:
                act(worker, results[index], *arguments)
            except EngineFailedError as error:
                results[index] = {"error": str(error)}

    def sample(worker: Worker, point: Point, tokens: int = job.tokens) -> Any:
        time.sleep(_SETTLE_S if len(workers) > 1 else 0)
        return worker.call("sample", asdict(point), tokens)

    def add_reply(worker: Worker, result: Result, method: str) -> None:
        """Adds what a method returns: the version and load time for "ready", or peak memory for "peak"."""
        result.update(worker.call(method))

    def add_cold_start(worker: Worker, result: Result) -> None:
        result["cold_ttft_s"] = sample(worker, job.point(), _WARM_UP_TOKENS)["ttft_s"]

    def warm_up_batching(worker: Worker, _result: Result) -> None:
        sample(worker, job.point("requests", 2), _WARM_UP_TOKENS)

    def add_sample(worker: Worker, result: Result, point: Point, names: Sequence[str]) -> None:
        """Adds a sample of the named figures, and updates their medians."""
        figures = sample(worker, point)
        for name in names:
            result["samples"].setdefault(name, []).append(figures[name])
            result[name] = statistics.median(result["samples"][name])

    def add_scaling_row(worker: Worker, result: Result, axis: str, value: int) -> None:
        figures = sample(worker, job.point(axis, value))
        result["scaling"].append({"axis": axis, "value": value} | figures)

    def add_achieved_rates(worker: Worker, result: Result) -> None:
        """Adds the GB/s and GFLOPS that the timings imply. Only our engine reports them."""
        result.update(worker.call("achieved", result))

    take_turns(add_reply, "ready")
    take_turns(add_cold_start)
    for _ in range(job.repeats):
        take_turns(add_sample, job.point(), ["prompt_tokens", "total_s", "ttft_s", "decode_tok_s"])
    if job.requests > 1:
        take_turns(warm_up_batching)
        for _ in range(job.repeats):
            take_turns(add_sample, job.point("requests", job.requests), ["batch_tok_s"])
    take_turns(add_reply, "peak")  # The peak of memory is read before the larger work below.
    for axis, values in job.scaling.items():
        for value in values:
            take_turns(add_scaling_row, axis, value)
    take_turns(add_achieved_rates)
    return results
