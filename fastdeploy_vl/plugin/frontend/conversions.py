"""The routes that FastDeploy lacks: token ids, their text, and images' embeddings."""

import functools
import os
import tempfile
import uuid
from typing import Any

import numpy as np

from fastdeploy_vl.inputs.embedding import ImageEmbedding
from fastdeploy_vl.inputs.messages import parse_messages
from fastdeploy_vl.plugin.frontend.admission import served_name
from fastdeploy_vl.plugin.frontend.exchange import Exchange
from fastdeploy_vl.protocol import conversions
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.requests import TOKENIZE, DetokenizeRequest, EmbeddingRequest, TokenizeRequest


def with_tokenizer(path: str, data: bytes, server: Any) -> dict[str, Any]:
    """`server` is the state of FastDeploy's app."""
    request = TokenizeRequest.parse(data) if path == TOKENIZE else DetokenizeRequest.parse(data)
    served_name(server, request.model, request.lora_path)
    processor, context = server.engine_client.data_processor, server.engine_client.max_model_len
    if isinstance(request, DetokenizeRequest):
        return conversions.detokenize(request, processor.builder(None, context, b""), processor.vocab_size)
    builder = processor.builder(request.mm_processor_kwargs, context, b"")
    if request.messages:
        processor.limits.check_image_count(len(parse_messages(request.messages, builder.processor.marker)[1]))
    return conversions.tokenize(request, builder)


class Encoding:
    """One request for embeddings. The worker leaves their features in a private folder."""

    def __init__(self, data: bytes, server: Any, exchange: Exchange) -> None:
        request, client = EmbeddingRequest.parse(data), server.engine_client
        self._model, self._exchange = served_name(server, request.model, request.lora_path), exchange
        self._processor = processor = client.data_processor
        processor.limits.check_image_count(len(request.images))
        builder = processor.builder(request.mm_processor_kwargs, client.max_model_len, exchange.cache_scope)
        self.images = [
            builder.without_prompt(url, f"image {number}") for number, url in enumerate(request.images, 1)
        ]
        self.size = conversions.embedding_bytes(self.images, builder)
        if self.size > (most := processor.limits.max_held_bytes):
            raise ApiError(413, f"the request is too large: the limit is {most:,} bytes with its reply")

    @functools.cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="fastdeploy-vl-")

    def request_for(self, index: int) -> dict[str, Any]:
        """The body of a completion that has this image encoded. Its prompt goes into the exchange."""
        self._exchange.prompts = [
            self._processor.admit_encoding(self.images[index], self._file(index), self._exchange)
        ]
        return {"model": self._model, "prompt": [[0]], "request_id": str(uuid.uuid4())}

    def answer(self) -> dict[str, Any]:
        embeddings = []
        for index, forms in enumerate(self.images):
            if not os.path.exists(self._file(index)):
                raise ApiError(503, "FastDeploy's worker gave no features: it is busy, or its disk is full")
            with np.load(self._file(index)) as features:
                pairs = list(zip(features.values(), (form.expansion for form in forms), strict=True))
            embeddings.append(ImageEmbedding.of(pairs, self._processor.encoder_identity()))
        return conversions.embedding_list(self._model, embeddings)

    def close(self) -> None:
        self._folder.cleanup()

    def _file(self, index: int) -> str:
        return os.path.join(self._folder.name, f"{index}.npz")
