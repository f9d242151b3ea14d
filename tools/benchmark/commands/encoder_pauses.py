"""Measures how long a stream pauses while another request's page is encoded."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from fastdeploy_vl import Predictor, SamplingParams
from tools.benchmark.inputs import ask_about, noise_image, positive

_TURNS = 3
_SETTLING_TOKENS = 16  # The stream is well past its prefill when the page comes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("width", type=positive, nargs="?", default=1680, help="of the page, in pixels")
    parser.add_argument("height", type=positive, nargs="?", default=1680)


def first_token_seconds(predictor: Predictor, page: Image.Image) -> float:
    start = time.perf_counter()
    predictor.chat(ask_about(page, "Read the text."), SamplingParams(max_tokens=1))
    return time.perf_counter() - start


def beside_a_stream(predictor: Predictor, page: Image.Image) -> tuple[float, list[float]]:
    """Returns the page's wait for its first token, and the stream's waits for its tokens meanwhile."""
    stream = predictor.stream([{"role": "user", "content": "Count."}], SamplingParams(ignore_eos=True))
    for _ in range(_SETTLING_TOKENS):
        next(stream)
    with ThreadPoolExecutor(1) as thread:
        wait = thread.submit(first_token_seconds, predictor, page)
        times = [time.perf_counter()]
        while not wait.done():
            next(stream)
            times.append(time.perf_counter())
    stream.close()
    return wait.result(), np.diff(times).tolist()


def run(args: argparse.Namespace) -> None:
    options = {"max_pixels": args.width * args.height} if "ocr" in args.model.lower() else None
    with Predictor(args.model, mm_processor_kwargs=options) as predictor:
        first_token_seconds(predictor, noise_image(64, 64))  # This warms it up.
        for turn in range(_TURNS):
            alone = first_token_seconds(predictor, noise_image(args.width, args.height, 2 * turn + 1))
            wait, pauses = beside_a_stream(predictor, noise_image(args.width, args.height, 2 * turn + 2))
            longest = max(pauses, default=0)
            print(
                f"the page waited {alone:.2f} s alone, and {wait:.2f} s beside a stream; "
                f"that got {len(pauses)} tokens, and paused for {longest:.3f} s ({longest / wait:.1%})"
            )
