"""Compares our float32 answers with the authors' implementation, token by token. See docs/benchmarks.md.

Exits with 0 if they agree, 1 if they differ, and 2 if the comparison could not be made.
"""

import argparse
import json
import sys
from pathlib import Path

from fastdeploy_vl import FastDeployVLError, Predictor, Reply, SamplingParams
from fastdeploy_vl.core.quantization import SCHEMES
from fastdeploy_vl.core.runtime import import_paddle
from tools.compare.launch import reference_answers
from tools.compare.verdict import judge

_COMPARED_PER_STEP = 5  # The logprobs of this many of our likeliest tokens are compared at each step.


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.compare", description=__doc__)
    add = parser.add_argument
    add("model", help="a folder or hub name, in the authors' format")
    add("images", nargs="+", type=Path)
    add("--reference-python", default=sys.executable, help="an interpreter with torch and the authors' code")
    add("--prompt", default="Read the text in the image.")
    add("--tokens", type=int, default=32, help="the most in a reply")
    add("--tolerance", type=float, default=2e-3, help="for a logprob")
    add("--mm-processor-kwargs", type=json.loads, default={}, help="JSON, for both sides")
    add("--quantization", choices=SCHEMES, help="of our side alone")
    add(
        "--trust-remote-code",
        action="store_true",
        help="lets the reference run the checkpoint's Python files",
    )
    return parser.parse_args()


def _our_replies(args: argparse.Namespace, folder: Path) -> list[Reply]:
    params = SamplingParams(temperature=0, max_tokens=args.tokens, logprobs=_COMPARED_PER_STEP)
    question = {"type": "text", "text": args.prompt}
    replies = []
    with Predictor(
        folder, dtype="float32", quantization=args.quantization, mm_processor_kwargs=args.mm_processor_kwargs
    ) as predictor:
        for image in args.images:
            parts = [{"type": "image", "image": str(image)}, question]
            replies.append(predictor.chat([{"role": "user", "content": parts}], params))
    return replies


def compare(args: argparse.Namespace) -> bool:
    """Prints a verdict for each image, and returns whether all of them passed."""
    import_paddle()
    from fastdeploy_vl.models.registry import open_family

    checkpoint = open_family(args.model).checkpoint
    model_type = checkpoint.config.get("model_type")
    if model_type == "dots_ocr" and not args.trust_remote_code:
        raise FastDeployVLError(
            "dots.ocr's reference is code in its folder: read it, then pass --trust-remote-code"
        )
    replies = _our_replies(args, checkpoint.folder)  # Our memory is free again before the reference loads.
    cases = []
    for image, reply in zip(args.images, replies, strict=True):
        best_ids = [list(step) for step in reply.logprobs or []]
        cases.append({"image": str(image), "token_ids": reply.token_ids, "best_ids": best_ids})
    job = {
        "folder": str(checkpoint.folder),
        "model_type": model_type,
        "prompt": args.prompt,
        "cases": cases,
        "processor_kwargs": args.mm_processor_kwargs,
    }
    answers = reference_answers(args.reference_python, job)

    passed = True
    for image, reply, answer in zip(args.images, replies, answers, strict=True):
        logprobs = [dict(step) for step in answer["logprobs"]]
        verdict = judge(reply, answer["prompt_token_ids"], logprobs, args.tolerance)
        print(f"{image}: {reply.text!r}", *verdict.lines, "PASS" if verdict.passed else "FAIL", "", sep="\n")
        passed &= verdict.passed
    return passed


if __name__ == "__main__":
    try:
        sys.exit(0 if compare(_arguments()) else 1)
    except (FastDeployVLError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
