"""Holds one engine in this process. Arguments: the job as JSON, and the time of the launch.

Each line of standard input is a JSON list, a method of `Session` and its arguments, and gets a line in reply.
"""

import contextlib
import importlib
import json
import os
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


class Session:
    """Answers the driver's calls about one engine."""

    def __init__(self, engine: Engine, job: Job, load_s: float) -> None:
        self._engine = engine
        self._workload = Workload(job)
        self._load_s = load_s

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def ready(self) -> dict[str, Any]:
        return {"version": self._engine.version, "load_s": self._load_s}

    def sample(self, fields: dict[str, int], tokens: int) -> dict[str, float]:
        point = Point(**fields)
        requests = self._workload.requests(point)
        start = time.perf_counter()
        replies = self._engine.serve(requests, tokens)
        counts = [reply.tokens for reply in replies]
        if counts != [tokens] * len(requests):
            raise SystemExit(f"asked for {tokens} tokens each, but got {counts}")
        if point.prompt_tokens and any(reply.prompt_tokens != point.prompt_tokens for reply in replies):
            raise SystemExit(f"the engine did not compute prompts of {point.prompt_tokens} tokens: {replies}")
        decode_seconds = [max(reply.last - reply.first, 1e-9) for reply in replies]
        return {
            "prompt_tokens": replies[0].prompt_tokens,
            "ttft_s": statistics.median(reply.first - start for reply in replies),
            "total_s": statistics.median(reply.last - start for reply in replies),
            "decode_tok_s": statistics.median((tokens - 1) / seconds for seconds in decode_seconds),
            "batch_tok_s": sum(counts) / (max(reply.last for reply in replies) - start),
        }

    def peak(self) -> dict[str, float]:
        (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._engine.pid}/status").read_text())
        return {"peak_rss_mb": int(kibibytes) / 1024}

    def achieved(self, result: dict[str, Any]) -> dict[str, Any]:
        rates = getattr(self._engine, "achieved", None)  # Only our engine knows its bytes and FLOP.
        return rates(result) if rates else {}


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    launched = float(sys.argv[2])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # This unwinds the stack, so a server ends too.
    # Engines print, so the replies get the real standard output, and all else goes to standard error.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    adapter = importlib.import_module(f"tools.benchmark.engines.{_ADAPTERS[job.engine]}")
    with contextlib.closing(adapter.Adapter(job)) as engine:
        session = Session(engine, job, time.time() - launched)
        for line in sys.stdin:
            reply = session.call(*json.loads(line))
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
