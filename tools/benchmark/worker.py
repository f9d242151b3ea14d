"""Measures one engine in this process. Arguments: the job as JSON, the launch time, the result's file."""

import contextlib
import importlib
import json
import re
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from tools.benchmark.job import OURS, Engine, Job, Point
from tools.benchmark.workload import Workload

_ADAPTERS = {
    OURS: "ours",
    "transformers": "hugging_face",
    "vllm": "vllm_offline",
    "llama.cpp": "llama_server",
}


def sample(engine: Engine, workload: Workload, point: Point, tokens: int) -> dict[str, float]:
    requests = workload.requests(point)
    start = time.perf_counter()
    replies = engine.serve(requests, tokens)
    if (counts := [reply.tokens for reply in replies]) != [tokens] * len(requests):
        raise SystemExit(f"asked for {tokens} tokens each, but got {counts}")
    if point.prompt_tokens and any(reply.prompt_tokens != point.prompt_tokens for reply in replies):
        raise SystemExit(f"the engine did not compute prompts of {point.prompt_tokens} tokens: {replies}")
    return {
        "prompt_tokens": replies[0].prompt_tokens,
        "ttft_s": statistics.median(reply.first - start for reply in replies),
        "decode_tok_s": statistics.median((tokens - 1) / max(r.last - r.first, 1e-9) for r in replies),
        "batch_tok_s": sum(counts) / (max(reply.last for reply in replies) - start),
    }


def measure(engine: Engine, job: Job) -> dict[str, Any]:
    workload = Workload(job)

    def medians(point: Point, repeats: int) -> dict[str, float]:
        samples = [sample(engine, workload, point, job.tokens) for _ in range(repeats)]
        return {name: statistics.median_low(one[name] for one in samples) for name in samples[0]}

    result: dict[str, Any] = {"cold_ttft_s": sample(engine, workload, job.point(), 2)["ttft_s"]}
    result |= medians(job.point(), job.repeats)
    del result["batch_tok_s"]
    if job.requests > 1:
        sample(engine, workload, job.point("requests", 2), 2)
        result["batch_tok_s"] = medians(job.point("requests", job.requests), job.repeats)["batch_tok_s"]
    result["peak_rss_mb"] = _peak_megabytes(engine.pid)  # before the larger work below
    result["scaling"] = [
        {"axis": axis, "value": value, **medians(job.point(axis, value), 1)}
        for axis, values in job.scaling.items()
        for value in values
    ]
    return result


def _peak_megabytes(pid: int) -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) / 1024


def main() -> None:
    job, launched, output = Job(**json.loads(sys.argv[1])), float(sys.argv[2]), Path(sys.argv[3])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, so that a server ends too
    adapter = importlib.import_module(f"tools.benchmark.engines.{_ADAPTERS[job.engine]}")
    with contextlib.closing(adapter.Adapter(job)) as engine:
        result = {"version": engine.version, "load_s": time.time() - launched} | measure(engine, job)
        if job.engine == OURS:
            result |= engine.achieved(result)
    output.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
