"""Answers the requests that need no decoder: token ids, their text, and images' embeddings."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import whole_number
from fastdeploy_vl.inputs.builder import PromptBuilder
from fastdeploy_vl.inputs.embedding import ImageEmbedding
from fastdeploy_vl.inputs.prompt import PromptImage
from fastdeploy_vl.protocol.limits import MAX_TOKENIZED
from fastdeploy_vl.protocol.requests import DetokenizeRequest, TokenizeRequest, ending_of

_BYTES_PER_VALUE = 4 * 4  # A float32 is held four times: in an array, a file, base64 and JSON.


def tokenize(request: TokenizeRequest, builder: PromptBuilder) -> dict[str, Any]:
    """Answers /tokenize. Messages give the ids that chat would use, with their images expanded."""
    long_builder = replace(builder, context=_max_tokens(builder))
    if request.messages is not None and request.prompt is None:
        ending = ending_of(vars(request))
        ids = long_builder.from_messages(request.messages, ending).token_ids
    elif request.prompt is not None and request.messages is None:
        ids = long_builder.text_ids([request.prompt], add_bos=request.add_special_tokens)
    else:
        raise InputError("give either a prompt or messages")

    token_strs = None
    if request.return_token_strs:
        token_strs = list(map(builder.processor.tokenizer.backend.id_to_token, ids))
    return {"count": len(ids), "max_model_len": builder.context, "tokens": ids, "token_strs": token_strs}


def detokenize(request: DetokenizeRequest, builder: PromptBuilder, vocab_size: int) -> dict[str, Any]:
    """Answers /detokenize."""
    max_tokens = _max_tokens(builder)
    if len(request.tokens) > max_tokens:
        raise InputError(f"there are too many tokens: the limit is {max_tokens:,}")
    ids = [whole_number("each of tokens", token, 0, vocab_size - 1) for token in request.tokens]
    return {"prompt": builder.processor.tokenizer.decode(ids)}


def _max_tokens(builder: PromptBuilder) -> int:
    return max(builder.context, MAX_TOKENIZED)


def embedding_bytes(images: Iterable[Sequence[PromptImage]], builder: PromptBuilder) -> int:
    """Returns the memory that the reply for these images takes. Each is as `image_forms` gives it."""
    rows = 0
    for forms in images:
        rows += sum(len(form.rows) for form in forms)
    return rows * builder.features.width * _BYTES_PER_VALUE


def embedding_list(model: str, embeddings: Sequence[ImageEmbedding]) -> dict[str, Any]:
    """Answers /v1/image_embeddings."""
    data = [
        {
            "object": "image_embedding",
            "index": index,
            "shape": list(embedding.features.shape),
            "image_embeds": base64.b64encode(embedding.to_bytes()).decode(),
        }
        for index, embedding in enumerate(embeddings)
    ]
    return {"object": "list", "model": model, "data": data}
