"""A checkpoint's tokenizer.json, with the special tokens that its other files declare."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import tokenizers
from pydantic import BaseModel

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.core.validation import parse

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_WINDOW = 1 << 16  # characters; tokenizing takes over 100 bytes of memory for each
_TOKENS_PER_CUT = 256  # far more than cutting a text in two can add


class _Token(BaseModel):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    single_word: bool = False


class _Settings(BaseModel):
    added_tokens_decoder: dict[int, _Token] = {}
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    cls_token: str | _Token | None = None
    sep_token: str | _Token | None = None


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, required: Sequence[str] = ()) -> None:
        """Special tokens of `required` that the files lack are appended, in order."""
        self._path = checkpoint.folder / "tokenizer.json"
        text = read_text(self._path)
        try:
            self.backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises plain exceptions
            raise CheckpointError(f"{self._path} is not a valid tokenizer: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()

        values = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
        settings = parse(_Settings, values, str(checkpoint.folder / "tokenizer_config.json"), CheckpointError)
        declared = [token for _, token in sorted(settings.added_tokens_decoder.items())]
        for token in [*declared, *(_Token(content=content, special=True) for content in required)]:
            if self.backend.token_to_id(token.content) is None:
                self.backend.add_tokens([tokenizers.AddedToken(**token.model_dump())])

        roles = {name: token for name, token in settings if name.endswith("_token")}
        self.roles: Mapping[str, str] = {
            name: getattr(token, "content", token) for name, token in roles.items() if token
        }
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self._byte_vocabularies: dict[int, LLTokenizer] = {}
        self._building = threading.Lock()

    def id_of(self, token: str) -> int:
        index: int | None = self.backend.token_to_id(token)
        if index is None:
            raise CheckpointError(f"{self._path} lacks the token {token}")
        return index

    def encode(self, text: str) -> list[int]:
        """Adds no BOS. Special tokens that are spelt out in the text become their ids."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text is not valid Unicode: it has a lone surrogate at {error.start}"
            ) from None
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=False)  # frees the GIL
        ids: list[int] = encoding.ids
        return ids

    def certainly_exceeds(self, text: str, tokens: int) -> bool:
        """Whether a long text has well over so many tokens. It stops early, and takes little memory."""
        starts = range(0, len(text), _WINDOW) if len(text) > max(_WINDOW, tokens // 4) else ()
        counts = (len(self.encode(text[start : start + _WINDOW])) - _TOKENS_PER_CUT for start in starts)
        return any(total > tokens for total in itertools.accumulate(counts))

    def decode(self, ids: Sequence[int]) -> str:
        """Ids past the tokenizer's vocabulary, which models have as padding, give no text."""
        text: str = self.backend.decode(ids, skip_special_tokens=False)
        return text

    def byte_vocabulary(self, end_id: int) -> "LLTokenizer":
        """Built on first use, which takes up to a second."""
        from llguidance import LLTokenizer  # so that a GPU's check needs no llguidance

        with self._building:
            built = self._byte_vocabularies
            try:
                if end_id not in built:
                    built[end_id] = LLTokenizer(self.backend.to_str(), eos_token=end_id)
            except ValueError as error:
                raise CheckpointError(f"the bytes of this model's tokens cannot be told: {error}") from None
            return built[end_id]
