"""Keeps a request's `bad_words` out of its reply."""

from collections.abc import Iterable, Sequence

from fastdeploy_vl.inputs.tokenizer import Tokenizer


def spellings(words: Iterable[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Returns each word's tokens, with a space before it and without."""
    runs = []
    for word in words:
        for space in ("", " "):
            run = tokenizer.encode(space + word.lstrip())
            if run:
                runs.append(run)
    return runs


def completing_tokens(runs: Iterable[Sequence[int]], reply: Sequence[int]) -> list[int]:
    """Returns the tokens that would complete one of the runs if they came next."""
    tokens = []
    for *prefix, last in runs:
        if not prefix or reply[-len(prefix) :] == prefix:
            tokens.append(last)
    return tokens
