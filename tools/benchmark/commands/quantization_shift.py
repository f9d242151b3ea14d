"""Measures how far quantization moves a model's answers.

The unquantized model answers questions about each image, and each quantized one is scored on those replies.
"""

import argparse
import json
from dataclasses import dataclass

import numpy as np

from fastdeploy_vl import Predictor, Reply, SamplingParams
from fastdeploy_vl.core.quantization import SCHEMES
from tools.benchmark.inputs import Messages, ask_about, positive

QUESTIONS = ("Describe this image in detail.", "Read the text, and explain what it is for.")
_MAX_TOKENS_PER_TRY = 16  # All that a model generates after a disagreement is wasted.


@dataclass(frozen=True)
class Answer:
    image: str
    messages: Messages
    reply: Reply
    logprobs: list[float]


def answer(predictor: Predictor, image: str, question: str, tokens: int) -> Answer:
    messages = ask_about(image, question)
    reply = predictor.chat(messages, SamplingParams(temperature=0, max_tokens=tokens))
    return Answer(image, messages, reply, predictor.score(messages, reply.token_ids))


def mean_shift(predictor: Predictor, answers: list[Answer]) -> float:
    """Returns the mean absolute change of a reply token's logprob."""
    shifts = [
        np.subtract(predictor.score(one.messages, one.reply.token_ids), one.logprobs) for one in answers
    ]
    return float(np.abs(np.concatenate(shifts)).mean())


def disagreements(predictor: Predictor, expected: Answer) -> int:
    """Counts the reply's tokens that are not this model's first choice, given those before them."""
    wanted = expected.reply.token_ids
    checked = 0
    count = 0
    while checked < len(wanted):
        max_tokens = min(_MAX_TOKENS_PER_TRY, len(wanted) - checked)
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        prompt = expected.reply.prompt_token_ids + wanted[:checked]
        for token in predictor.generate(prompt, [expected.image], params).token_ids:
            agrees = token == wanted[checked]
            checked += 1
            if not agrees:
                count += 1
                break
    return count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--tokens", type=positive, default=64, help="the most in a reply")
    parser.add_argument("--mm-processor-kwargs", type=json.loads)


def run(args: argparse.Namespace) -> None:
    with Predictor(args.model, mm_processor_kwargs=args.mm_processor_kwargs) as predictor:
        answers = [answer(predictor, image, text, args.tokens) for image in args.images for text in QUESTIONS]
    tokens = sum(len(one.logprobs) for one in answers)
    for scheme in SCHEMES:
        with Predictor(
            args.model, quantization=scheme, mm_processor_kwargs=args.mm_processor_kwargs
        ) as model:
            shift = mean_shift(model, answers)
            wrong = sum(disagreements(model, one) for one in answers)
        print(f"{scheme}: mean shift {shift:.3f}, top-1 agreement {1 - wrong / tokens:.1%}, {tokens} tokens")
