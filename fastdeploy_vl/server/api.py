"""The answers to the requests that have a body, whether they come over HTTP or from a file."""

import asyncio
from collections.abc import Sequence

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.reply import Reply
from fastdeploy_vl.engine.engine import Job
from fastdeploy_vl.inputs.builder import Overrides, PromptBuilder
from fastdeploy_vl.inputs.messages import image_in
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.protocol import conversions, requests
from fastdeploy_vl.protocol.entrance import salted
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.protocol.requests import DetokenizeRequest, EmbeddingRequest, ModelRequest, TokenizeRequest
from fastdeploy_vl.server.call import Call, Route, SendEvents
from fastdeploy_vl.server.documents import DOCUMENTS, Documents, EmbeddedModel
from fastdeploy_vl.server.replies import ChatCompletion, Completion, Json, TextCompletion, counts
from fastdeploy_vl.server.requests import ChatRequest, CompletionRequest, GenerationRequest, StreamOptions
from fastdeploy_vl.server.service import Pieces, Service, image_parts

_LOGPROB_BYTES = 600  # for one token's, from the engine's dict to the reply's JSON


class Api:
    def __init__(self, service: Service, names: ServedNames) -> None:
        self.service, self.names, self._engine = service, names, service.engine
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

    def _builder(
        self, request: ModelRequest, call: Call, overrides: Overrides = None
    ) -> tuple[str, PromptBuilder]:
        name, lora = self.names.resolve(request.model, request.lora_path)
        call.visit.notes["model"] = name
        caller = self.service.caller(salted(call.visit.key, getattr(request, "cache_salt", None)))
        return name, self._engine.prompts(overrides, caller, lora)

    async def _chat(self, chat: ChatRequest, call: Call) -> Json | None:
        (name, builder), images = (
            self._builder(chat, call, chat.mm_processor_kwargs),
            image_parts(chat.messages),
        )
        _take_places(call, chat.n)
        await self.service.fetch_images(images, call.held)

        def prepare() -> list[Prompt]:
            prompt = builder.from_messages(chat.messages, requests.ending_of(vars(chat)))
            for part in images:
                part.clear()  # or a waiting request would hold its images twice
            return [prompt]

        completion = ChatCompletion(chat, name, call.visit.request_id, self._engine.processor)
        return await self._generate(
            chat, await self.service.run(prepare, with_images=bool(images)), completion, call
        )

    async def _complete(self, request: CompletionRequest, call: Call) -> Json | None:
        (name, builder), given = self._builder(request, call), requests.prompts_in(request.prompt, request.n)
        _take_places(call, request.n * len(given))

        def prepare(prompt: str | list[int]) -> Prompt:
            if isinstance(prompt, str):
                return builder.from_text([prompt], (), add_bos=request.add_special_tokens)
            return builder.from_ids(self._engine.token_ids("prompt", prompt), ())

        completion = TextCompletion(request, given, name, call.visit.request_id, self._engine.processor)
        return await self._generate(
            request, await self.service.run(lambda: list(map(prepare, given))), completion, call
        )

    async def _generate(
        self, request: GenerationRequest, prompts: Sequence[Prompt], completion: Completion, call: Call
    ) -> Json | None:
        if request.stream and not call.send_events:
            raise ApiError(400, "a batch's replies cannot be streamed", param="stream")
        params, tokens = (
            await self.service.run(request.params),
            sum(len(prompt.token_ids) for prompt in prompts),
        )
        if params.prompt_logprobs is not None:
            call.held.take(tokens * request.n * (params.prompt_logprobs + 1) * _LOGPROB_BYTES)
        pieces = Pieces(self._engine, len(prompts) * request.n, every_piece=request.stream)

        def submit() -> None:
            if params.logprobs is not None:
                self._engine.processor.token_bytes(0)  # slow at first, so not left to the event loop
            self._engine.submit(prompts, params, request.n, pieces.job)

        try:
            await self.service.run(submit, with_images=bool(prompts[0].images))
            if request.stream and call.send_events:
                await call.send_events(await self.service.run(lambda: completion.openings(prompts)))
                replies = await _stream(pieces, completion, call.send_events, request.stream_options, tokens)
            else:
                ends = {index: piece.reply async for batch in pieces for index, piece in batch if piece.reply}
                replies = [ends[index] for index in sorted(ends)]
        finally:
            pieces.job.cancel()
        call.replies, call.prompt_tokens = replies, tokens
        call.visit.notes |= {
            "prompt_tokens": tokens,
            "completion_tokens": completion.usage(replies)["completion_tokens"],
        }
        return None if request.stream else await asyncio.to_thread(completion.whole, replies)

    async def _embed(self, request: EmbeddingRequest, call: Call) -> Json:
        name, builder = self._builder(request, call, request.mm_processor_kwargs)
        parts = [{"type": "image", "image": url} for url in request.images]
        await self.service.fetch_images(parts, call.held)
        images, job, run = list(map(image_in, parts)), Job[list[Array]](), self.service.run
        planned = (builder.without_prompt(image, f"image {number}") for number, image in enumerate(images, 1))
        call.held.take(await run(lambda: conversions.embedding_bytes(planned, builder), with_images=True))
        try:
            return await run(
                lambda: conversions.embedding_list(name, self._engine.encode(images, builder, job)),
                with_images=True,
            )
        finally:
            job.cancel()

    async def _tokenize(self, request: TokenizeRequest, call: Call) -> Json:
        _, builder = self._builder(request, call, request.mm_processor_kwargs)
        await self.service.fetch_images(images := image_parts(request.messages or ()), call.held)
        return await self.service.run(
            lambda: conversions.tokenize(request, builder), with_images=bool(images)
        )

    async def _detokenize(self, request: DetokenizeRequest, call: Call) -> Json:
        _, builder = self._builder(request, call)
        return await self.service.run(
            lambda: conversions.detokenize(request, builder, self._engine.vocab_size)
        )


def _take_places(call: Call, choices: int) -> None:
    if choices > call.place.most:
        raise ApiError(400, f"n is above --max-concurrency, {call.place.most}, over all prompts", param="n")
    call.place.take(choices - 1)


async def _stream(
    pieces: Pieces,
    completion: Completion,
    send_events: SendEvents,
    options: StreamOptions,
    prompt_tokens: int,
) -> list[Reply]:
    ends, tokens = {}, 0
    async for batch in pieces:
        events = []
        for index, piece in batch:
            tokens += len(piece.token_ids)
            if piece.reply:
                ends[index] = piece.reply
            if piece.text or piece.reply or piece.logprobs:
                events.append(event := completion.step(index, piece))
                if options.include_usage:
                    event["usage"] = counts(prompt_tokens, tokens) if options.continuous_usage_stats else None
        if events:
            await send_events(events)
    replies = [ends[index] for index in sorted(ends)]
    if options.include_usage:
        await send_events([completion.closing(replies)])
    return replies
