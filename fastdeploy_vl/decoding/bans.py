"""Words that a reply must not have."""

from collections.abc import Iterable, Sequence

from fastdeploy_vl.inputs.tokenizer import Tokenizer


def spellings(words: Iterable[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each word's tokens, with a space before it and without."""
    runs = (tokenizer.encode(space + word.lstrip()) for word in words for space in ("", " "))
    return [run for run in runs if run]


def completing(runs: Iterable[Sequence[int]], reply: Sequence[int]) -> list[int]:
    """The tokens that would complete one of the runs."""
    return [last for *before, last in runs if not before or reply[-len(before) :] == before]
