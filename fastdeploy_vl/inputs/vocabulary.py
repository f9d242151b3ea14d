"""A tokenizer's tokens as bytes, which may be parts of characters."""

import re
import threading
import weakref
from collections.abc import Callable

import llguidance
import tokenizers

from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.inputs.tokenizer import Tokenizer

# A byte-level vocabulary writes these bytes as themselves, and the others as U+0100 and up, in order.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_STAND_INS = dict(enumerate(sorted(set(range(0x100)) - set(_VISIBLE)), 0x100))

_built: weakref.WeakKeyDictionary[Tokenizer, dict[int, llguidance.LLTokenizer]]
_built = weakref.WeakKeyDictionary()
_building = threading.Lock()


def byte_vocabulary(tokenizer: Tokenizer, end_id: int) -> llguidance.LLTokenizer:
    """Built on first use, which takes up to a second, and freed with the tokenizer."""
    with _building:
        built = _built.setdefault(tokenizer, {})
        if end_id not in built:
            try:
                built[end_id] = llguidance.LLTokenizer(tokenizer.backend.to_str(), eos_token=end_id)
            except ValueError as error:
                raise CheckpointError(f"the bytes of this model's tokens cannot be told: {error}") from None
        return built[end_id]


def token_bytes(tokenizer: Tokenizer) -> Callable[[int], bytes]:
    """Ids past the tokenizer's vocabulary have none."""
    backend = tokenizer.backend
    added = frozenset(backend.get_added_tokens_decoder())
    byte_level = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)

    def bytes_of(token: int) -> bytes:
        piece: str = backend.id_to_token(token) or ""
        if token in added:
            return piece.encode()
        if byte_level:
            try:
                return piece.translate(_STAND_INS).encode("latin-1")
            except UnicodeEncodeError:  # the decoder also takes such a token as plain text
                return piece.encode()
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("\u2581", " ").encode()

    return bytes_of
