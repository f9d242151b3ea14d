"""Times the main families' first token, on random weights, beside another checkout's."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from tools.benchmark.inputs import positive
from tools.random_checkpoint import write_checkpoint
from tools.shapes import SHAPES


class Work(NamedTuple):
    """The model and the requests with which one family is timed."""

    shape: str  # a key of `SHAPES`
    changes: dict[str, Any]  # These replace values in the shape's config.
    images: list[tuple[int, int]]  # Each size in pixels is one request. With none, 1,500 tokens are sent.
    tower_only: bool = False  # Only the vision encoder is timed.


_CROP_SIZES = [(560 + 28 * column, 140 + 28 * row) for row in range(4) for column in range(5)]
WORK = {
    "dots.ocr": Work(
        "dots-ocr",
        {"num_hidden_layers": 1, "vision_config": {"num_hidden_layers": 2}},
        [(1652, 2352)],
        tower_only=True,
    ),
    "paddleocr-vl": Work("paddleocr-vl", {}, _CROP_SIZES),
    "vl2-tiny": Work("deepseek-vl2-tiny", {}, [(1152, 1152)]),
    "vl2-small": Work("deepseek-vl2-small", {"language_config": {"num_hidden_layers": 4}}, []),
}
# This script runs in either checkout, so it uses public names alone.
_TIMED = """
import json, sys, time
from PIL import Image
from fastdeploy_vl import Predictor, SamplingParams
sizes, tower_only = json.loads(sys.argv[2])
images = [Image.effect_noise(size, 60) for size in sizes]
one_token = SamplingParams(max_tokens=1)
with Predictor(sys.argv[1], device="cpu") as predictor:
    predictor.generate(list(range(300, 400)), params=one_token)
    start = time.perf_counter()
    if tower_only:
        predictor.encode_images(images)
    elif images:
        parts = [[{"type": "image", "image": image}, {"type": "text", "text": "OCR:"}] for image in images]
        predictor.chat_batch([[{"role": "user", "content": content}] for content in parts], one_token)
    else:
        predictor.generate(list(range(1000, 2500)), params=one_token)
    print(time.perf_counter() - start)
"""


def seconds(checkout: Path, folder: str, work: Work) -> float:
    """Times the work in a new process, with a checkout's code and the checkpoint in `folder`."""
    command = [sys.executable, "-c", _TIMED, folder, json.dumps([work.images, work.tower_only])]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return float(subprocess.check_output(command, cwd=checkout, env=environment))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--only", choices=WORK, nargs="+", default=list(WORK))
    parser.add_argument("--repeats", type=positive, default=3)


def run(args: argparse.Namespace) -> None:
    checkouts = Path(__file__).parents[3], args.other.resolve()
    for name in args.only:
        work = WORK[name]
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(SHAPES[work.shape].with_config(work.changes), Path(folder))
            turns = [[seconds(each, folder, work) for each in checkouts] for _ in range(args.repeats)]
        ours, other = map(statistics.median, zip(*turns, strict=True))
        print(f"{name}: {ours:.1f} s, against {other:.1f} s: {other / ours:.2f} times as fast", flush=True)
