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


class Contestant(Protocol):
    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `worker.Session`."""


def measure(contestants: Sequence[Contestant], job: Job) -> list[Result]:
    """Returns each engine's figures. One that fails has only an `error`, and the others go on."""
    results: list[Result] = [{"samples": {}, "scaling": []} for _ in contestants]

    def take_turns(act: Callable[..., None], *arguments: Any) -> None:
        """Calls `act` with each engine that has not failed, its result, and the arguments."""
        for index, contestant in enumerate(contestants):
            if "error" in results[index]:
                continue
            try:
                act(contestant, results[index], *arguments)
            except EngineFailedError as error:
                results[index] = {"error": str(error)}

    def sample(contestant: Contestant, point: Point, tokens: int = job.tokens) -> Any:
        time.sleep(_SETTLE_S if len(contestants) > 1 else 0)
        return contestant.call("sample", asdict(point), tokens)

    def add_reply(contestant: Contestant, result: Result, method: str) -> None:
        result.update(contestant.call(method))

    def add_cold_start(contestant: Contestant, result: Result) -> None:
        result["cold_ttft_s"] = sample(contestant, job.point(), _WARM_UP_TOKENS)["ttft_s"]

    def warm_up_batching(contestant: Contestant, _result: Result) -> None:
        sample(contestant, job.point("requests", 2), _WARM_UP_TOKENS)

    def add_sample(contestant: Contestant, result: Result, point: Point, names: Sequence[str]) -> None:
        """Adds a sample of the named figures, and updates their medians."""
        figures = sample(contestant, point)
        for name in names:
            result["samples"].setdefault(name, []).append(figures[name])
            result[name] = statistics.median(result["samples"][name])

    def add_scaling_row(contestant: Contestant, result: Result, axis: str, value: int) -> None:
        figures = sample(contestant, job.point(axis, value))
        result["scaling"].append({"axis": axis, "value": value} | figures)

    def add_achieved_rates(contestant: Contestant, result: Result) -> None:
        result.update(contestant.call("achieved", result))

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
