"""Offers the tokenizer to users, in the manner of transformers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, whole_number
from fastdeploy_vl.inputs.processor import Processor

_MAX_TOKEN_ID = 2**31 - 1


class PublicTokenizer:
    """The part of transformers' interface that the authors' examples use, with the tokens that they add."""

    def __init__(self, processor: Processor[Any]) -> None:
        self._tokenizer = processor.tokenizer
        self._bos_ids = processor.bos_ids
        self.bos_token_id: int | None = self._bos_ids[0] if self._bos_ids else self._id_of_role("bos_token")

        eos_id = self._id_of_role("eos_token")
        if eos_id is None or eos_id not in processor.stop_ids:
            eos_id = min(processor.stop_ids)
        self.eos_token_id: int = eos_id

        pad_id = self._id_of_role("pad_token")
        self.pad_token_id: int = eos_id if pad_id is None else pad_id

    def _id_of_role(self, role: str) -> int | None:
        """Returns the id of the token that the checkpoint declares for a role such as "eos_token"."""
        token = self._tokenizer.roles.get(role)
        if token is None:
            return None
        token_id: int | None = self._tokenizer.backend.token_to_id(token)
        return token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"the tokenizer takes a string, not {brief(text)}")
        ids = self._tokenizer.encode(text)
        return self._bos_ids + ids if add_special_tokens else ids

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        hidden = self._tokenizer.special_ids if skip_special_tokens else frozenset()
        return self._tokenizer.decode([token for token in _checked(token_ids) if token not in hidden])

    def batch_decode(self, rows: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(row, skip_special_tokens) for row in rows]

    def convert_ids_to_tokens(self, token_ids: int | Iterable[int]) -> Any:
        """Returns a token for an id, or a list for a list."""
        tokens = list(map(self._tokenizer.backend.id_to_token, _checked(token_ids)))
        return tokens[0] if isinstance(token_ids, int | np.integer) else tokens

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """Returns an id for a token, or a list for a list. An unknown token gives None."""
        token_to_id = self._tokenizer.backend.token_to_id
        if isinstance(tokens, str):
            return token_to_id(tokens)
        return [token_to_id(token) for token in tokens]


def _checked(token_ids: int | Iterable[int]) -> list[int]:
    """Returns one id, or several, as a list of checked ids."""
    if isinstance(token_ids, int | np.integer):
        token_ids = [int(token_ids)]
    return [whole_number("each token id", int(token), 0, _MAX_TOKEN_ID) for token in token_ids]
