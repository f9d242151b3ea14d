"""Loads a checkpoint's tokenizer.json, with the special tokens that its other files declare."""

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

# A long text is counted in windows of this length, since tokenizing takes over 100 bytes for each character.
_WINDOW_CHARACTERS = 1 << 16
_TOKENS_PER_CUT = 256  # This is far more than cutting a text in two can add.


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

    def tokens_by_role(self) -> dict[str, str]:
        """Returns the text of each token that has a role such as "eos_token"."""
        tokens = {}
        for name, token in self:
            if name.endswith("_token") and token:
                tokens[name] = token.content if isinstance(token, _Token) else token
        return tokens


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, required: Sequence[str] = ()) -> None:
        """Loads the files, and appends the special tokens of `required` that they lack, in order."""
        self._path = checkpoint.folder / "tokenizer.json"
        text = read_text(self._path)
        try:
            self.backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises plain exceptions.
            raise CheckpointError(f"{self._path} is not a valid tokenizer: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()

        values = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
        settings = parse(_Settings, values, str(checkpoint.folder / "tokenizer_config.json"), CheckpointError)
        declared = [token for _, token in sorted(settings.added_tokens_decoder.items())]
        required_tokens = [_Token(content=content, special=True) for content in required]
        for token in declared + required_tokens:
            if self.backend.token_to_id(token.content) is None:
                self.backend.add_tokens([tokenizers.AddedToken(**token.model_dump())])

        self.roles: Mapping[str, str] = settings.tokens_by_role()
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
        """Returns the text's ids, without BOS. Special tokens that are spelt out in it become their ids."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text is not valid Unicode: it has a lone surrogate at {error.start}"
            ) from None
        # The call for a batch releases the GIL.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids

    def certainly_exceeds(self, text: str, tokens: int) -> bool:
        """Tells whether a long text has well over this many tokens. It stops early, in little memory."""
        is_short = len(text) <= max(_WINDOW_CHARACTERS, tokens // 4)
        if is_short:
            return False
        lower_bound = 0
        for start in range(0, len(text), _WINDOW_CHARACTERS):
            window = text[start : start + _WINDOW_CHARACTERS]
            lower_bound += len(self.encode(window)) - _TOKENS_PER_CUT
            if lower_bound > tokens:
                return True
        return False

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the ids' text. Ids past the vocabulary, which models have as padding, give none."""
        text: str = self.backend.decode(ids, skip_special_tokens=False)
        return text

    def byte_vocabulary(self, end_id: int) -> "LLTokenizer":
        """Returns llguidance's view of the tokens as bytes. The first call builds it, in up to a second."""
        from llguidance import LLTokenizer  # It is imported late, so that a GPU's check does not need it.

        with self._building:
            if end_id not in self._byte_vocabularies:
                try:
                    self._byte_vocabularies[end_id] = LLTokenizer(self.backend.to_str(), eos_token=end_id)
                except ValueError as error:
                    message = f"the bytes of this model's tokens cannot be told: {error}"
                    raise CheckpointError(message) from None
            return self._byte_vocabularies[end_id]
