"""Lets the engines take turns, sample by sample, so that a machine's changing speed meets them all alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, Protocol

from tools.benchmark.job import Job, Point

_SETTLE_S = 0.25  # OpenMP's threads spin for up to 0.2 s after their last work


class EngineFailedError(Exception):
    pass


class Contestant(Protocol):
    def call(self, method: str, *arguments: Any) -> Any:
        """A method of `worker.Session`."""


def measure(contestants: Sequence[Contestant], job: Job) -> list[dict[str, Any]]:
    """Each one's figures. One that fails has only an `error`, and the others go on."""
    results: list[dict[str, Any]] = [{"samples": {}, "scaling": []} for _ in contestants]

    def turn(act: Callable[[Contestant, dict[str, Any]], None]) -> None:
        for index, contestant in enumerate(contestants):
            if "error" in results[index]:
                continue
            try:
                act(contestant, results[index])
            except EngineFailedError as error:
                results[index] = {"error": str(error)}

    def sample(contestant: Contestant, point: Point, tokens: int = job.tokens) -> Any:
        time.sleep(_SETTLE_S if len(contestants) > 1 else 0)
        return contestant.call("sample", asdict(point), tokens)

    def medians(point: Point, *names: str) -> None:
        def add(contestant: Contestant, result: dict[str, Any]) -> None:
            figures = sample(contestant, point)
            for name in names:
                result["samples"].setdefault(name, []).append(figures[name])
                result[name] = statistics.median(result["samples"][name])

        for _ in range(job.repeats):
            turn(add)

    def scale(axis: str, value: int) -> None:
        row = {"axis": axis, "value": value}
        turn(lambda one, result: result["scaling"].append(row | sample(one, job.point(axis, value))))

    turn(lambda one, result: result.update(one.call("ready")))
    turn(lambda one, result: result.update(cold_ttft_s=sample(one, job.point(), 2)["ttft_s"]))
    medians(job.point(), "prompt_tokens", "total_s", "ttft_s", "decode_tok_s")
    if job.requests > 1:
        turn(lambda one, _: sample(one, job.point("requests", 2), 2))
        medians(job.point("requests", job.requests), "batch_tok_s")
    turn(lambda one, result: result.update(one.call("peak")))  # before the larger work below
    for axis, values in job.scaling.items():
        for value in values:
            scale(axis, value)
    turn(lambda one, result: result.update(one.call("achieved", result)))
    return results
