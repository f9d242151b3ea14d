"""Answers the routes that FastDeploy lacks: token ids, their text, and images' embeddings."""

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


def tokenize_or_detokenize(path: str, data: bytes, server: Any) -> dict[str, Any]:
    """Answers /tokenize or /detokenize. `server` is the state of FastDeploy's app."""
    request = TokenizeRequest.parse(data) if path == TOKENIZE else DetokenizeRequest.parse(data)
    served_name(server, request.model, request.lora_path)  # This raises for an unknown model.
    processor = server.engine_client.data_processor
    context = server.engine_client.max_model_len
    if isinstance(request, DetokenizeRequest):
        builder = processor.builder(None, context, b"")
        return conversions.detokenize(request, builder, processor.vocab_size)

    builder = processor.builder(request.mm_processor_kwargs, context, b"")
    if request.messages:
        _turns, images = parse_messages(request.messages, builder.processor.marker)
        processor.limits.check_image_count(len(images))
    return conversions.tokenize(request, builder)


class Encoding:
    """One request for embeddings. The worker leaves their features in a private folder."""

    def __init__(self, data: bytes, server: Any, exchange: Exchange) -> None:
        request = EmbeddingRequest.parse(data)
        client = server.engine_client
        self._model = served_name(server, request.model, request.lora_path)
        self._exchange = exchange
        self._processor = client.data_processor
        limits = self._processor.limits
        limits.check_image_count(len(request.images))

        builder = self._processor.builder(
            request.mm_processor_kwargs, client.max_model_len, exchange.cache_scope
        )
        self.images = [
            builder.image_forms(url, f"image {number}") for number, url in enumerate(request.images, 1)
        ]
        self.reply_bytes = conversions.embedding_bytes(self.images, builder)
        max_bytes = limits.max_held_bytes
        if self.reply_bytes > max_bytes:
            raise ApiError(413, f"the request is too large: the limit is {max_bytes:,} bytes with its reply")

    @functools.cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="fastdeploy-vl-")

    def request_for(self, index: int) -> dict[str, Any]:
        """Returns the body of a completion that has this image encoded. Its prompt goes into the exchange."""
        admitted = self._processor.admit_encoding(self.images[index], self._file(index), self._exchange)
        self._exchange.prompts = [admitted]
        return {"model": self._model, "prompt": [[0]], "request_id": str(uuid.uuid4())}

    def answer(self) -> dict[str, Any]:
        """Reads the features that the worker has written, and returns the reply."""
        embeddings = []
        for index, forms in enumerate(self.images):
            file = self._file(index)
            if not os.path.exists(file):
                raise ApiError(503, "FastDeploy's worker gave no features: it is busy, or its disk is full")
            expansions = [form.expansion for form in forms]
            with np.load(file) as features:
                pairs = list(zip(features.values(), expansions, strict=True))
            embeddings.append(ImageEmbedding.of(pairs, self._processor.encoder_identity()))
        return conversions.embedding_list(self._model, embeddings)

    def close(self) -> None:
        self._folder.cleanup()

    def _file(self, index: int) -> str:
        return os.path.join(self._folder.name, f"{index}.npz")
