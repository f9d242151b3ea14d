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
    """With pixels of its own, so that no cache helps."""
    png = io.BytesIO()
    noise_image(16, 16, seed).resize((512, 512)).save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe it."}]
    return [{"role": "user", "content": parts}]


def run_all(complete: Callable[[Messages], str], conversations: list[Messages]) -> tuple[float, list[str]]:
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

    ratios = []
    for turn in range(repeats + 1):  # the first is a warm-up
        conversations = [conversation(turn * requests + index) for index in range(requests if turn else 1)]
        (own, expected), (through, found) = (run_all(way, conversations) for way in (direct, served))
        if found != expected:
            raise SystemExit("the server and the predictor gave different texts")
        if turn:
            ratios.append(own / through)
            print(
                f"predictor {requests * tokens / own:.1f}, server {requests * tokens / through:.1f} tokens/s"
            )
    print(f"the server has {statistics.median(ratios):.1%} of the predictor's throughput")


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
                ready = next((line for line in server.stderr or () if line.startswith("Serving on")), None)
                if ready is None:
                    raise SystemExit("the server did not start")
                address = ready.split()[-1]
                compare(predictor, address, args.requests, args.tokens, args.repeats)
        finally:
            server.terminate()
