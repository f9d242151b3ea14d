"""Access to the recorded fixtures, and ways to vary them."""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fastdeploy_vl import SamplingParams
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT32
from fastdeploy_vl.inputs.builder import PromptBuilder

GOLDEN = Path(__file__).parent / "golden"
IMAGES = GOLDEN / "images"
REAL_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
REAL_DOCLING = "ibm-granite/granite-docling-258M"
TOLERANCE = 5e-4
SMALL = sorted(path.parent.name for path in GOLDEN.glob("*/checkpoint"))


def checkpoint_of(fixture):
    return REAL_SMOLVLM if fixture == "smolvlm-256m" else GOLDEN / fixture / "checkpoint"


def cases_of(fixture, file="cases.json"):
    """The cases by name, with absolute image paths."""
    cases = json.loads((GOLDEN / fixture / file).read_text(encoding="utf-8"))
    for case in cases:
        for part in image_parts(case):
            part["image_url"]["url"] = str(GOLDEN / part["image_url"]["url"])
    return {case["name"]: case for case in cases}


def chat_cases(fixture):
    """Those that `chat` reproduces: for dots.ocr, the prompt's string form."""
    return cases_of(fixture, "cases-string.json" if fixture.startswith("dots-ocr") else "cases.json")


def images_of(case):
    return [part["image_url"]["url"] for part in image_parts(case)]


def image_parts(case):
    lists = [message["content"] for message in case["messages"] if not isinstance(message["content"], str)]
    return [part for parts in lists for part in parts if part["type"] == "image_url"]


def greedy(case):
    """Asks for more logprobs than were recorded, since the lower ranks can be nearly tied."""
    return SamplingParams(temperature=0, max_tokens=len(case["token_ids"]), logprobs=20)


def assert_recorded(reply, case):
    assert reply.prompt_token_ids == case["prompt_token_ids"]
    assert reply.token_ids == case["token_ids"]
    for found, recorded in zip(reply.logprobs, case["logprobs"], strict=True):
        assert {token: found[token] for token, _ in recorded} == pytest.approx(dict(recorded), abs=TOLERANCE)


def ask(text, *images):
    """One user message: the images, then the text."""
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def prompts_of(processor, options=None, context=4096):
    return PromptBuilder(processor, processor.options.overridden(options), context)


def decoded(prompt):
    """With its images' pixels."""
    return replace(prompt, images=tuple(image.decoded() for image in prompt.images))


def copy_checkpoint(fixture, folder):
    return Path(shutil.copytree(checkpoint_of(fixture), folder / fixture))


def edit_json(path, change):
    """`change` alters the parsed file in place."""
    value = json.loads(path.read_text(encoding="utf-8"))
    change(value)
    path.write_text(json.dumps(value), encoding="utf-8")


@contextlib.contextmanager
def memory_growth():
    """How far resident memory rose above its start, as `bytes` of what it yields. For `own_process` tests."""

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    growth, start = SimpleNamespace(), peak()
    yield growth
    growth.bytes = peak() - start


def dequantize(words, in_features, bits):
    """Words [rows, out] -> float32 [in, out]."""
    width = words.shape[1]
    runs = words.view(np.uint32).reshape(-1, 5 if bits == 4 else len(words), 1, width)
    shifts = np.arange(0, 32, bits, dtype=np.uint32)[:, None]
    codes = (runs[:, :-1] >> shifts & np.uint32(2**bits - 1)).astype(FLOAT32)
    scale, offset = (
        (runs[:, -1:] >> shift).astype(np.uint16).view(BFLOAT16).astype(FLOAT32) for shift in (0, 16)
    )
    return (codes * scale + offset).reshape(-1, width)[:in_features]
