"""Answers the requests that have a body, whether they come over HTTP or from a file."""

import asyncio
from collections.abc import Sequence

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.reply import Reply
from fastdeploy_vl.engine.engine import Job
from fastdeploy_vl.inputs.builder import Overrides, PromptBuilder
from fastdeploy_vl.inputs.messages import image_in
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.protocol import conversions, requests
from fastdeploy_vl.protocol.entrance import salted_scope
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.protocol.requests import DetokenizeRequest, EmbeddingRequest, ModelRequest, TokenizeRequest
from fastdeploy_vl.server.call import Call, Route, SendEvents
from fastdeploy_vl.server.documents import DOCUMENTS, Documents, EmbeddedModel
from fastdeploy_vl.server.replies import ChatCompletion, Completion, Json, TextCompletion, token_counts
from fastdeploy_vl.server.requests import ChatRequest, CompletionRequest, GenerationRequest, StreamOptions
from fastdeploy_vl.server.service import Pieces, Service, image_parts

_LOGPROB_BYTES = 600  # One logprob takes this much memory on its way from the engine's dict to the JSON.


class Api:
    """The routes that take a body, each with the method that answers it."""

    def __init__(self, service: Service, names: ServedNames) -> None:
        self.service = service
        self.names = names
        self._engine = service.engine
        self.routes = {
            requests.CHAT: Route(ChatRequest, "Answer messages", self._chat),
            requests.COMPLETIONS: Route(CompletionRequest, "Continue texts or token ids", self._complete),
            requests.EMBEDDINGS: Route(EmbeddingRequest, "Encode images for image_embeds parts", self._embed),
            DOCUMENTS: Documents(EmbeddedModel(service, names)).route,
            requests.TOKENIZE: Route(
                TokenizeRequest, "Give the ids of a text or of messages", self._tokenize
            ),
            requests.DETOKENIZE: Route(DetokenizeRequest, "Give the text of ids", self._detokenize),
        }

    def _resolve_model(
        self, request: ModelRequest, call: Call, overrides: Overrides = None
    ) -> tuple[str, PromptBuilder]:
        """Returns the name of the model that the request asks for, and the builder of its prompts."""
        name, lora = self.names.resolve(request.model, request.lora_path)
        call.visit.notes["model"] = name
        cache_scope = salted_scope(call.visit.key, getattr(request, "cache_salt", None))
        caller = self.service.caller(cache_scope)
        return name, self._engine.prompts(overrides, caller, lora)

    async def _chat(self, chat: ChatRequest, call: Call) -> Json | None:
        name, builder = self._resolve_model(chat, call, chat.mm_processor_kwargs)
        images = image_parts(chat.messages)
        _take_places(call, chat.n)
        await self.service.fetch_images(images, call.held)

        def build_prompts() -> list[Prompt]:
            prompt = builder.from_messages(chat.messages, requests.ending_of(vars(chat)))
            for part in images:
                part.clear()  # Otherwise a waiting request would hold its images twice.
            return [prompt]

        completion = ChatCompletion(chat, name, call.visit.request_id, self._engine.processor)
        prompts = await self.service.run(build_prompts, with_images=bool(images))
        return await self._generate(chat, prompts, completion, call)

    async def _complete(self, request: CompletionRequest, call: Call) -> Json | None:
        name, builder = self._resolve_model(request, call)
        sent_prompts = requests.prompts_in(request.prompt, request.n)
        _take_places(call, request.n * len(sent_prompts))

        def build_prompt(prompt: str | list[int]) -> Prompt:
            if isinstance(prompt, str):
                return builder.from_text([prompt], (), add_bos=request.add_special_tokens)
            return builder.from_ids(self._engine.token_ids("prompt", prompt), ())

        def build_prompts() -> list[Prompt]:
            return [build_prompt(prompt) for prompt in sent_prompts]

        completion = TextCompletion(
            request, sent_prompts, name, call.visit.request_id, self._engine.processor
        )
        prompts = await self.service.run(build_prompts)
        return await self._generate(request, prompts, completion, call)

    async def _generate(
        self, request: GenerationRequest, prompts: Sequence[Prompt], completion: Completion, call: Call
    ) -> Json | None:
        """Runs the prompts on the engine. Returns the whole answer, or None if it was streamed."""
        if request.stream and not call.send_events:
            raise ApiError(400, "a batch's replies cannot be streamed", param="stream")
        params = await self.service.run(request.params)
        prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        if params.prompt_logprobs is not None:
            logprob_count = prompt_tokens * request.n * (params.prompt_logprobs + 1)
            call.held.take(logprob_count * _LOGPROB_BYTES)
        pieces = Pieces(self._engine, len(prompts) * request.n, every_piece=request.stream)

        def submit() -> None:
            if params.logprobs is not None:
                # The first call is slow, so it is not left to the event loop.
                self._engine.processor.token_bytes(0)
            self._engine.submit(prompts, params, request.n, pieces.job)

        try:
            await self.service.run(submit, with_images=bool(prompts[0].images))
            if request.stream and call.send_events:
                await call.send_events(await self.service.run(lambda: completion.opening_chunks(prompts)))
                replies = await _stream(
                    pieces, completion, call.send_events, request.stream_options, prompt_tokens
                )
            else:
                replies = await _collect(pieces)
        finally:
            pieces.job.cancel()

        call.replies = replies
        call.prompt_tokens = prompt_tokens
        call.visit.notes["prompt_tokens"] = prompt_tokens
        call.visit.notes["completion_tokens"] = completion.usage(replies)["completion_tokens"]
        if request.stream:
            return None
        return await asyncio.to_thread(completion.whole, replies)

    async def _embed(self, request: EmbeddingRequest, call: Call) -> Json:
        name, builder = self._resolve_model(request, call, request.mm_processor_kwargs)
        parts = [{"type": "image", "image": url} for url in request.images]
        await self.service.fetch_images(parts, call.held)
        images = [image_in(part) for part in parts]
        job = Job[list[Array]]()

        def count_reply_bytes() -> int:
            planned = (
                builder.image_forms(image, f"image {number}") for number, image in enumerate(images, 1)
            )
            return conversions.embedding_bytes(planned, builder)

        def encode() -> Json:
            return conversions.embedding_list(name, self._engine.encode(images, builder, job))

        reply_bytes = await self.service.run(count_reply_bytes, with_images=True)
        call.held.take(reply_bytes)
        try:
            return await self.service.run(encode, with_images=True)
        finally:
            job.cancel()

    async def _tokenize(self, request: TokenizeRequest, call: Call) -> Json:
        _, builder = self._resolve_model(request, call, request.mm_processor_kwargs)
        images = image_parts(request.messages or ())
        await self.service.fetch_images(images, call.held)
        return await self.service.run(
            lambda: conversions.tokenize(request, builder), with_images=bool(images)
        )

    async def _detokenize(self, request: DetokenizeRequest, call: Call) -> Json:
        _, builder = self._resolve_model(request, call)
        return await self.service.run(
            lambda: conversions.detokenize(request, builder, self._engine.vocab_size)
        )


def _take_places(call: Call, choices: int) -> None:
    """Takes a place in the queue for each choice but the first, which has one already."""
    max_choices = call.place.max_amount
    if choices > max_choices:
        raise ApiError(400, f"n is above --max-concurrency, {max_choices}, over all prompts", param="n")
    call.place.take(choices - 1)


async def _collect(pieces: Pieces) -> list[Reply]:
    """Waits for all choices, and returns their replies in order."""
    finished = {}
    async for batch in pieces:
        for index, piece in batch:
            if piece.reply:
                finished[index] = piece.reply
    return [finished[index] for index in sorted(finished)]


async def _stream(
    pieces: Pieces,
    completion: Completion,
    send_events: SendEvents,
    options: StreamOptions,
    prompt_tokens: int,
) -> list[Reply]:
    """Sends the pieces as they come, and returns the choices' replies in order."""
    finished = {}
    completion_tokens = 0
    async for batch in pieces:
        events = []
        for index, piece in batch:
            completion_tokens += len(piece.token_ids)
            if piece.reply:
                finished[index] = piece.reply
            if not (piece.text or piece.reply or piece.logprobs):
                continue
            event = completion.chunk_of(index, piece)
            if options.include_usage and options.continuous_usage_stats:
                event["usage"] = token_counts(prompt_tokens, completion_tokens)
            elif options.include_usage:
                event["usage"] = None
            events.append(event)
        if events:
            await send_events(events)

    replies = [finished[index] for index in sorted(finished)]
    if options.include_usage:
        await send_events([completion.usage_chunk(replies)])
    return replies
