"""Compares the server's throughput with the predictor's, on the same requests and in turns.

It needs the `openai` package, whose work on the same cores counts against the server.
"""

import argparse
import base64
import io
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fastdeploy_vl import Predictor, SamplingParams
from tools.benchmark.inputs import Messages, noise_image, positive


def conversation(seed: int) -> Messages:
    """Returns a message whose image has pixels of its own, so that no cache helps."""
    png = io.BytesIO()
    noise_image(16, 16, seed).resize((512, 512)).save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe it."}]
    return [{"role": "user", "content": parts}]


def run_all(complete: Callable[[Messages], str], conversations: list[Messages]) -> tuple[float, list[str]]:
    """Sends all conversations at once, and returns the seconds that they took and their replies."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(conversations)) as pool:
        texts = list(pool.map(complete, conversations))
    return time.perf_counter() - start, texts


def compare(predictor: Predictor, address: str, requests: int, tokens: int, repeats: int) -> None:
    import openai  # The other commands run without it.

    client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)

    def direct(messages: Messages) -> str:
        return "".join(piece.text for piece in predictor.stream(messages, params))

    def served(messages: Messages) -> str:
        chunks = client.chat.completions.create(
            model="model",
            messages=messages,
            temperature=0,
            max_tokens=tokens,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def time_both(seeds: range) -> tuple[float, float]:
        """Returns the predictor's seconds and the server's, for the same conversations."""
        conversations = [conversation(seed) for seed in seeds]
        direct_s, expected = run_all(direct, conversations)
        served_s, found = run_all(served, conversations)
        if found != expected:
            raise SystemExit("the server and the predictor gave different texts")
        return direct_s, served_s

    time_both(range(1))  # This warms both up.
    total_tokens = requests * tokens
    ratios = []
    for turn in range(1, repeats + 1):
        direct_s, served_s = time_both(range(turn * requests, (turn + 1) * requests))
        ratios.append(direct_s / served_s)
        print(f"predictor {total_tokens / direct_s:.1f}, server {total_tokens / served_s:.1f} tokens/s")
    print(f"the server has {statistics.median(ratios):.1%} of the predictor's throughput")


def _wait_for_address(server: subprocess.Popen[str]) -> str:
    assert server.stderr
    for line in server.stderr:
        if line.startswith("Serving on"):
            return line.split()[-1]
    raise SystemExit("the server did not start")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("--requests", type=positive, default=8)
    parser.add_argument("--tokens", type=positive, default=64)
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--mm-processor-kwargs", default='{"do_image_splitting": false}')


def run(args: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "fastdeploy_vl", "serve", args.model, "--engine=embedded", "--port=0"]
    command += ["--mm-processor-kwargs", args.mm_processor_kwargs]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            with Predictor(args.model, mm_processor_kwargs=json.loads(args.mm_processor_kwargs)) as predictor:
                address = _wait_for_address(server)
                compare(predictor, address, args.requests, args.tokens, args.repeats)
        finally:
            server.terminate()
