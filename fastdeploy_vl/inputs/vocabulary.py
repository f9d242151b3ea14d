"""A tokenizer's tokens as bytes, which may be parts of characters."""

import functools
from collections.abc import Callable, Collection

import llguidance

from fastdeploy_vl.errors import CheckpointError
from fastdeploy_vl.inputs.tokenizer import Tokenizer


@functools.lru_cache(maxsize=4)
def byte_vocabulary(tokenizer: Tokenizer, stop_ids: Collection[int] = (0,)) -> llguidance.LLTokenizer:
    """Built on first use, which takes up to a second."""
    try:
        return llguidance.LLTokenizer(tokenizer.backend.to_str(), eos_token=sorted(stop_ids))
    except ValueError as error:
        raise CheckpointError(f"the bytes of this model's tokens cannot be told: {error}") from None


def token_bytes(tokenizer: Tokenizer) -> Callable[[int], bytes]:
    """Ids past the tokenizer's vocabulary have none."""
    added: dict[int, bytes] = {
        id_: token.content.encode() for id_, token in tokenizer.backend.get_added_tokens_decoder().items()
    }

    def bytes_of(token: int) -> bytes:
        if token in added:
            return added[token]
        vocabulary = byte_vocabulary(tokenizer)
        return vocabulary.decode_bytes([token]) if token < vocabulary.vocab_size else b""

    return bytes_of
