"""Requests with the replies that their rules must give. The same cases run on the predictor and FastDeploy.

The models are random, so a case starts from a recorded reply, or forces tokens with a bias.
"""

import re
from typing import NamedTuple

from fastdeploy_vl.decoding.text import TextStream
from fastdeploy_vl.models.registry import open_family
from tests.support import cases_of, checkpoint_of

FORCED = 100  # This bias makes a token certain.


class Case(NamedTuple):
    fields: dict
    token_ids: list
    text: str
    finish_reason: str


def recording_of(fixture):
    return cases_of(fixture)["landscape"]


def reply_cases(fixture):
    """The cases by name. Each is asked with `recording_of(fixture)`'s messages."""
    processor = open_family(checkpoint_of(fixture)).processor()
    recorded, ends = recording_of(fixture)["token_ids"], sorted(processor.stop_ids)
    hidden, end = processor.hidden_ids(None), ends[-1]
    letter = processor.tokenizer.encode("q")[-1]
    other = processor.tokenizer.encode("z")[-1]
    # The model would repeat the one letter for ever, and takes the other when it may not.
    looping = {"logit_bias": {letter: FORCED, other: FORCED / 2}}
    eager = {"logit_bias": {end: FORCED}}

    def text(ids):
        """Token by token, since some tokenizers blank a whole run of bytes for a single broken one."""
        stream = TextStream(processor.tokenizer.decode, ())
        return "".join(stream.add(token) for token in ids if token not in hidden) + stream.flush()

    def case(ids, finish_reason, written=None, **fields):
        fields = {"max_tokens": len(recorded), "temperature": 0} | fields
        return Case(fields, ids, text(ids) if written is None else written, finish_reason)

    to_stop_token = recorded[: recorded.index(recorded[4]) + 1]
    stop = re.search(r"(?<=..)[!-~]{3}", text(recorded))[0]
    before_stop = text(recorded).partition(stop)[0]
    to_stop = next(recorded[:count] for count in range(99) if stop in text(recorded[:count]))
    return {
        **{f"max_tokens of {n}": case(recorded[:n], "length", max_tokens=n) for n in (1, 2, len(recorded))},
        **{f"end token {each}": case([each], "stop", logit_bias={each: FORCED}) for each in ends},
        "an end token at the limit": case([end], "stop", max_tokens=1, **eager),
        "ignore_eos": case([end] * 3, "length", max_tokens=3, ignore_eos=True, **eager),
        "ignore_eos, with special tokens shown": case(
            [end] * 2,
            "length",
            processor.tokenizer.decode([end] * 2),
            max_tokens=2,
            ignore_eos=True,
            skip_special_tokens=False,
            **eager,
        ),
        "ignore_eos with min_tokens": case(
            [end] * 3, "length", max_tokens=3, min_tokens=2, ignore_eos=True, **eager
        ),
        "min_tokens of 1": case([*recorded[:1], end], "stop", min_tokens=1, **eager),
        "min_tokens of 5": case([*recorded[:5], end], "stop", min_tokens=5, **eager),
        "a stop token": case(to_stop_token, "stop", text(to_stop_token[:-1]), stop_token_ids=[recorded[4]]),
        "a stop token that is kept": case(
            to_stop_token, "stop", stop_token_ids=[recorded[4]], include_stop_str_in_output=True
        ),
        "a stop token with ignore_eos": case([end], "stop", stop_token_ids=[end], ignore_eos=True, **eager),
        "a stop token beyond the vocabulary": case(recorded, "length", stop_token_ids=[10**6], min_tokens=2),
        "a stop string": case(to_stop, "stop", before_stop, stop=[stop]),
        "a stop string that is kept": case(
            to_stop, "stop", before_stop + stop, stop=[stop], include_stop_str_in_output=True
        ),
        "a stop string at the limit": case(
            to_stop, "stop", before_stop, stop=[stop], max_tokens=len(to_stop)
        ),
        "a stop string before min_tokens": case(recorded, "length", stop=[stop], min_tokens=len(recorded)),
        "half a stop string at the limit": case(
            [letter] * 2, "length", "qq", stop=["qqq"], max_tokens=2, logit_bias={letter: FORCED}
        ),
        "a repeat within the window": case(
            [letter, letter, letter, other] * 2,
            "length",
            max_tokens=8,
            ngram_size=3,
            window_size=5,
            **looping,
        ),
        "a repeat of a token on the whitelist": case(
            [letter] * 6, "length", max_tokens=6, ngram_size=2, whitelist_token_ids=[letter, 10**6], **looping
        ),
        "a repeat that the other rules demand": case(
            [letter] * 4,
            "length",
            max_tokens=4,
            ngram_size=2,
            min_tokens=4,
            stop_token_ids=[token for token in range(4096) if token != letter],
        ),
        "a repeat that a grammar lets the reply avoid": case(
            [letter, letter, other], "length", max_tokens=3, ngram_size=2, guided_regex="[qz]{9}", **looping
        ),
        "a repeat before min_tokens": case(
            [letter, letter, other, end],
            "stop",
            ngram_size=2,
            min_tokens=3,
            logit_bias={end: FORCED, letter: FORCED * 2 / 3, other: FORCED / 3},
        ),
        "a grammar": case(
            [letter, end], "stop", "q", guided_choice=["q"], logit_bias={letter: 50, end: FORCED}
        ),
        "a grammar that is cut off": case(
            [letter] * 2, "length", "qq", guided_regex="q{9}", max_tokens=2, logit_bias={letter: FORCED}
        ),
    }


# These leave no token that may come next, and both runtimes must say so.
DEAD_END = {"min_tokens": 2, "stop_token_ids": list(range(4096))}
DEAD_END_MESSAGE = "leave no token that may come next"
