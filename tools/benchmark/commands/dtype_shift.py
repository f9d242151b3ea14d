"""Measures how far our default dtype moves logprobs from float32, beside transformers' bfloat16.

Our float32 answers each image greedily, and both engines are scored on those tokens in both dtypes.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from fastdeploy_vl import FastDeployVLError, Predictor, Reply, SamplingParams
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.runtime import import_paddle
from tools.benchmark.inputs import ask_about, positive
from tools.compare.launch import reference_answers

_NOT_IN_TRANSFORMERS = ("deepseek_vl_v2", "multi_modality", "dots_ocr")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or hub name that transformers loads without remote code")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--reference-python", default=sys.executable, help="an interpreter with transformers")
    parser.add_argument("--prompt", default="Read the text in the image.")
    parser.add_argument("--tokens", type=positive, default=64, help="the most in a reply")
    parser.add_argument("--mm-processor-kwargs", type=json.loads, default={}, help="JSON, for both engines")


def _predictor(args: argparse.Namespace, folder: Path, dtype: str) -> Predictor:
    return Predictor(folder, dtype=dtype, mm_processor_kwargs=args.mm_processor_kwargs)


def _our_logprobs(args: argparse.Namespace, predictor: Predictor, replies: list[Reply]) -> list[float]:
    logprobs = []
    for image, reply in zip(args.images, replies, strict=True):
        logprobs += predictor.score(ask_about(image, args.prompt), reply.token_ids)
    return logprobs


def _reference_logprobs(
    args: argparse.Namespace, checkpoint: Checkpoint, replies: list[Reply], dtype: str
) -> list[float]:
    """Returns the logprob that transformers gives each token of the replies, as one flat list."""
    cases = [
        {"image": image, "token_ids": reply.token_ids, "best_ids": [[token] for token in reply.token_ids]}
        for image, reply in zip(args.images, replies, strict=True)
    ]
    job = {
        "folder": str(checkpoint.folder),
        "model_type": checkpoint.config.get("model_type"),
        "dtype": dtype,
        "prompt": args.prompt,
        "processor_kwargs": args.mm_processor_kwargs,
        "cases": cases,
    }
    logprobs = []
    for reply, answer in zip(replies, reference_answers(args.reference_python, job), strict=True):
        if answer["prompt_token_ids"] != reply.prompt_token_ids:
            raise FastDeployVLError("transformers built another prompt: `python -m tools.compare` shows how")
        for token, step in zip(reply.token_ids, answer["logprobs"], strict=True):
            logprobs.append(dict(step)[token])
    return logprobs


def describe_shift(logprobs: list[float], exact: list[float]) -> str:
    shifts = np.abs(np.subtract(logprobs, exact))
    return f"mean shift {shifts.mean():.2g}, largest {shifts.max():.2g}, {len(shifts)} tokens"


def run(args: argparse.Namespace) -> None:
    import_paddle()
    from fastdeploy_vl.models.registry import open_family

    checkpoint = open_family(args.model).checkpoint
    if checkpoint.config.get("model_type") in _NOT_IN_TRANSFORMERS:
        raise FastDeployVLError(f"transformers cannot load {args.model} without its authors' code")

    greedy = SamplingParams(temperature=0, max_tokens=args.tokens)
    with _predictor(args, checkpoint.folder, "float32") as predictor:
        replies = [predictor.chat(ask_about(image, args.prompt), greedy) for image in args.images]
        exact = _our_logprobs(args, predictor, replies)
    with _predictor(args, checkpoint.folder, "auto") as predictor:
        rounded = _our_logprobs(args, predictor, replies)
    print(f"our default against our float32: {describe_shift(rounded, exact)}", flush=True)

    exact = _reference_logprobs(args, checkpoint, replies, "float32")
    rounded = _reference_logprobs(args, checkpoint, replies, "bfloat16")
    print(f"transformers' bfloat16 against its float32: {describe_shift(rounded, exact)}")
