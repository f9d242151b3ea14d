"""The answers that take no decoder: token ids, their text, and images' embeddings."""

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

_BYTES_PER_VALUE = 4 * 4  # a float32 as an array, a file, base64 and JSON


def tokenize(request: TokenizeRequest, builder: PromptBuilder) -> dict[str, Any]:
    """Messages give the ids that chat would use, with their images expanded."""
    roomy = replace(builder, context=max(builder.context, MAX_TOKENIZED))
    if request.messages is not None and request.prompt is None:
        ids = roomy.from_messages(request.messages, ending_of(vars(request))).token_ids
    elif request.prompt is not None and request.messages is None:
        ids = roomy.text_ids([request.prompt], add_bos=request.add_special_tokens)
    else:
        raise InputError("give either a prompt or messages")
    names = (
        list(map(builder.processor.tokenizer.backend.id_to_token, ids)) if request.return_token_strs else None
    )
    return {"count": len(ids), "max_model_len": builder.context, "tokens": ids, "token_strs": names}


def detokenize(request: DetokenizeRequest, builder: PromptBuilder, vocab_size: int) -> dict[str, Any]:
    if len(request.tokens) > (most := max(builder.context, MAX_TOKENIZED)):
        raise InputError(f"there are too many tokens: the limit is {most:,}")
    ids = [whole_number("each of tokens", token, 0, vocab_size - 1) for token in request.tokens]
    return {"prompt": builder.processor.tokenizer.decode(ids)}


def embedding_bytes(images: Iterable[Sequence[PromptImage]], builder: PromptBuilder) -> int:
    """The memory that their reply takes. Each is as `without_prompt` gives it."""
    return sum(len(form.rows) for own in images for form in own) * builder.features.width * _BYTES_PER_VALUE


def embedding_list(model: str, embeddings: Sequence[ImageEmbedding]) -> dict[str, Any]:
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
