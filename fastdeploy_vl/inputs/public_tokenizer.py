"""The tokenizer as users get it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, whole_number
from fastdeploy_vl.inputs.processor import Processor


class PublicTokenizer:
    """The part of transformers' interface that the authors' examples use, with the tokens that they add."""

    def __init__(self, processor: Processor[Any]) -> None:
        self._tokenizer, self._bos_ids = processor.tokenizer, processor.bos_ids
        ids = {
            role: self._tokenizer.backend.token_to_id(token) for role, token in self._tokenizer.roles.items()
        }
        self.bos_token_id: int | None = self._bos_ids[0] if self._bos_ids else ids.get("bos_token")
        self.eos_token_id: int = (
            ids["eos_token"] if ids.get("eos_token") in processor.stop_ids else min(processor.stop_ids)
        )
        self.pad_token_id: int = self.eos_token_id if ids.get("pad_token") is None else ids["pad_token"]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"the tokenizer takes a string, not {brief(text)}")
        return self._bos_ids * add_special_tokens + self._tokenizer.encode(text)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        hidden = self._tokenizer.special_ids if skip_special_tokens else frozenset()
        return self._tokenizer.decode([token for token in _checked(token_ids) if token not in hidden])

    def batch_decode(self, rows: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(row, skip_special_tokens) for row in rows]

    def convert_ids_to_tokens(self, token_ids: int | Iterable[int]) -> Any:
        tokens = list(map(self._tokenizer.backend.id_to_token, _checked(token_ids)))
        return tokens[0] if isinstance(token_ids, int | np.integer) else tokens

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """An id for a token, or a list for a list. An unknown token gives None."""
        find = self._tokenizer.backend.token_to_id
        return find(tokens) if isinstance(tokens, str) else list(map(find, tokens))


def _checked(token_ids: int | Iterable[int]) -> list[int]:
    token_ids = [int(token_ids)] if isinstance(token_ids, int | np.integer) else token_ids
    return [whole_number("each token id", int(token), 0, 2**31 - 1) for token in token_ids]
