"""How long a stream pauses while a page is encoded: python -m tools.encoder_pauses MODEL [WIDTH HEIGHT]"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from fastdeploy_vl import Predictor, SamplingParams


def first_token_seconds(predictor: Predictor, size: tuple[int, int], seed: int) -> float:
    page = Image.fromarray(np.random.default_rng(seed).integers(256, size=size[::-1], dtype=np.uint8))
    content = [{"type": "image", "image": page}, {"type": "text", "text": "Read the text."}]
    start = time.perf_counter()
    predictor.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=1))
    return time.perf_counter() - start


def main(model: str, width: str = "1680", height: str = "1680") -> None:
    size = int(width), int(height)
    options = {"max_pixels": size[0] * size[1]} if "ocr" in model.lower() else None
    with Predictor(model, mm_processor_kwargs=options) as predictor, ThreadPoolExecutor(1) as thread:
        first_token_seconds(predictor, (64, 64), 0)
        for seed in (1, 3, 5):
            alone = first_token_seconds(predictor, size, seed)
            question = [{"role": "user", "content": "Count."}]
            stream = predictor.stream(question, SamplingParams(ignore_eos=True))
            for _ in range(16):
                next(stream)
            page = thread.submit(first_token_seconds, predictor, size, seed + 1)
            times = [time.perf_counter()]
            while not page.done():
                next(stream)
                times.append(time.perf_counter())
            stream.close()
            pause, wait = np.diff(times).max(), page.result()
            print(
                f"the page waited {alone:.2f} s alone, and {wait:.2f} s beside a stream; "
                f"that got {len(times) - 1} tokens, and paused for {pause:.3f} s ({pause / wait:.1%})"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
