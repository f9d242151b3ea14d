"""Measures how an OCR tower's memory grows with its patches, on two layers of the real width."""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
from PIL import Image

from tools.random_checkpoint import write_checkpoint
from tools.shapes import SHAPES


def measure(folder: str, patches: int) -> None:
    from fastdeploy_vl import Predictor

    columns = round(math.sqrt(patches / 4 / math.sqrt(2)))  # the proportions of A4
    page = Image.effect_noise((28 * columns, 28 * round(patches / 4 / columns)), 60)
    with Predictor(folder, mm_processor_kwargs={"max_pixels": page.width * page.height}) as predictor:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = psutil.Process().memory_info().rss, time.perf_counter()
        (embedding,) = predictor.encode_images([page])
        seconds = time.perf_counter() - start
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    patches = 4 * len(embedding.features)
    print(
        json.dumps(
            {
                "patches": patches,
                "MB": growth // 10**6,
                "kB_per_patch": growth // patches // 1000,
                "s": round(seconds, 1),
            }
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["dots-ocr", "paddleocr-vl"])
    parser.add_argument("--patches", type=int, nargs="+", default=[2000, 20000])
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    shallow = shape.config | {
        "num_hidden_layers": 1,
        "vocab_size": 512,
        "vision_config": {"num_hidden_layers": 2},
    }
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(replace(shape, config=shallow), Path(folder))
        for patches in arguments.patches:  # a process each, so that one's heap does not serve the next
            code = f"from tools.tower_memory import measure; measure({folder!r}, {patches})"
            subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    main()
