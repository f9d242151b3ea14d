"""Measures how an OCR tower's memory grows with its patches, on two layers of the real width."""

import argparse
import json
import math
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil

from fastdeploy_vl import Predictor
from tools.benchmark.inputs import noise_image, positive
from tools.random_checkpoint import write_checkpoint
from tools.shapes import SHAPES

_PATCHES_PER_TOKEN = 4
_TOKEN_SIDE = 28  # pixels
_A4_RATIO = math.sqrt(2)
_SMALLEST_DECODER = {"num_hidden_layers": 1, "vocab_size": 512}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", choices=["dots-ocr", "paddleocr-vl"])
    parser.add_argument("--patches", type=positive, nargs="+", default=[2000, 20000])


def measure(folder: str, patches: int) -> dict[str, float]:
    tokens = patches / _PATCHES_PER_TOKEN
    columns = max(round(math.sqrt(tokens / _A4_RATIO)), 1)
    rows = max(round(tokens / columns), 1)
    page = noise_image(_TOKEN_SIDE * columns, _TOKEN_SIDE * rows)
    with Predictor(folder, mm_processor_kwargs={"max_pixels": page.width * page.height}) as predictor:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = psutil.Process().memory_info().rss
        start = time.perf_counter()
        (embedding,) = predictor.encode_images([page])
        seconds = time.perf_counter() - start
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    encoded = _PATCHES_PER_TOKEN * len(embedding.features)
    return {
        "patches": encoded,
        "MB": growth // 10**6,
        "kB_per_patch": growth // encoded // 1000,
        "s": round(seconds, 1),
    }


def run(args: argparse.Namespace) -> None:
    shape = SHAPES[args.shape].with_layers(2)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(replace(shape, config=shape.config | _SMALLEST_DECODER), Path(folder))
        for patches in args.patches:
            # Each size has a process, so that one's heap does not serve the next.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(json.dumps(process.submit(measure, folder, patches).result()))
