"""Runs llama.cpp's server, on a loopback port."""

import base64
import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tools.benchmark.job import LOOPBACK, Job, Request, Served

_TIMEOUT_S = 1800  # for the server to load, and for each request


class Adapter:
    def __init__(self, job: Job) -> None:
        # The system picks a free port, which is released again for the server.
        with socket.create_server((LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        self._address = f"http://{LOOPBACK}:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        folder = Path(job.gguf or "")
        slots = job.max_requests
        command = [job.program, "--host", LOOPBACK, "--port", port, "--offline", "--no-webui"]
        command += ["-m", folder / f"model-{job.dtype}.gguf", "-t", job.threads, "--cache-ram", 0]
        command += ["--parallel", slots, "--ctx-size", slots * job.context]
        if job.has_images:
            command += ["--mmproj", folder / f"mmproj-{job.dtype}.gguf"]
        self._server = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL)
        try:
            properties = self._properties()
        except BaseException:
            self.close()
            raise
        self.pid = self._server.pid
        self.version = properties.get("build_info", "")
        self._image_placeholder = properties.get("media_marker", "<__media__>")

    def _properties(self) -> Any:
        """Waits until the server is ready, and returns its properties. It answers with 503 while it loads."""
        deadline = time.monotonic() + _TIMEOUT_S
        while self._server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), self._open("/props") as response:
                return json.load(response)
            time.sleep(0.02)
        raise SystemExit("llama-server did not become ready")

    def _open(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._address + route, data, {"Content-Type": "application/json"})
        return self._opener.open(request, timeout=_TIMEOUT_S)

    def _prompt(self, request: Request) -> object:
        if not request.images:
            return request.token_ids
        message = {
            "role": "user",
            "content": self._image_placeholder * len(request.images) + request.question,
        }
        with self._open("/apply-template", {"messages": [message]}) as response:
            text = json.load(response)["prompt"]
        return {
            "prompt_string": text,
            "multimodal_data": [base64.b64encode(png).decode() for png in request.images],
        }

    def serve(self, requests: list[Request], tokens: int) -> list[Served]:
        greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "ignore_eos": True}

        def serve_one(request: Request) -> Served:
            body = {"prompt": self._prompt(request), "n_predict": tokens, "cache_prompt": False, **greedy}
            with self._open("/completion", body) as response:
                now = time.perf_counter()
                timings = json.load(response)["timings"]
            # Its clock for prediction starts once the first token is sampled.
            first = now - timings["predicted_ms"] / 1000
            return Served(timings["prompt_n"], timings["predicted_n"], first, now)

        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(serve_one, requests))

    def close(self) -> None:
        self._server.kill()
        self._server.wait()
