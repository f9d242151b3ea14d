"""Decides which tokens each step computes. First come, first served; it touches no tensor."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from fastdeploy_vl.engine.blocks import BlockManager
from fastdeploy_vl.engine.drafts import STEP_ROWS, worthwhile
from fastdeploy_vl.engine.request import Chunk, Request
from fastdeploy_vl.inputs.prompt import PromptImage
from fastdeploy_vl.ops.step import BLOCK_SIZE

MAX_LOGIT_ROWS = 64  # per request and step: scoring wants a vocabulary-wide row for every token
# While others stream, a chunk of an image's prompt may take this share of the time that its encoding took.
_PAUSE_SHARE = 1 / 25
_MIN_CHUNK = 96  # tokens; fewer would wait for memory

HasFeatures: TypeAlias = Callable[[Request[Any], list[PromptImage]], bool]


class Scheduler:
    def __init__(
        self,
        blocks: BlockManager,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        *,
        on_gpu: bool = False,
    ) -> None:
        """A GPU's step costs much the same whatever it holds, so there images are read whole and together."""
        self.blocks, self._on_gpu = blocks, on_gpu
        self._max_num_seqs, self._token_budget = max_num_seqs, max_num_batched_tokens
        self.waiting: deque[Request[Any]] = deque()
        self.running: list[Request[Any]] = []  # oldest first
        self.preemptions = 0
        self.seconds_per_token = math.inf  # in the latest step that read a prompt

    def retire(self) -> None:
        """Drops the requests that are over, and frees their blocks."""
        for request in [request for request in self.running if request.finished]:
            self.running.remove(request)
            self.blocks.release(request)
        self.waiting = deque(request for request in self.waiting if not request.finished)

    def schedule(self, has_features: HasFeatures) -> list[Chunk]:
        """Empty only if all requests wait for features, given that each fits the cache alone."""
        self._make_room()
        streaming = any(len(request.token_ids) > len(request.prompt.token_ids) for request in self.running)
        chunks: list[Chunk] = []
        budget = self._token_budget
        for request in itertools.chain(self.running[:], self._admissions(chunks, has_features)):
            start, most = request.num_computed, budget
            if streaming and request.encoding_seconds and not self._on_gpu:
                affordable = request.encoding_seconds * _PAUSE_SHARE / self.seconds_per_token
                most = min(most, max(int(affordable), _MIN_CHUNK))
            end = min(len(request.token_ids), start + most, request.next_logits + MAX_LOGIT_ROWS)
            chunks.append(Chunk(request, start, end))
            if not (budget := budget - (end - start)):
                break
        return chunks

    def with_guesses(self, chunks: list[Chunk], row_cost: float) -> list[Chunk]:
        """Follows decoding chunks with one for each guess that is likely to pay."""
        most = min(STEP_ROWS[-1], self._max_num_seqs, self._token_budget)
        if len(chunks) >= most or not all(chunk.decoding for chunk in chunks):
            return chunks
        offers = [chunk.request.guesses(most - 1) if chunk.logit_count else [] for chunk in chunks]
        counts, longer = worthwhile([[chance for _, chance in own] for own in offers], most, row_cost), []
        for (request, start, end), own, count in zip(chunks, offers, counts, strict=True):
            own = own[:count] if count and self.blocks.grow(request, awaited=count) else []
            request.guessed = {place: token for place, (token, _) in enumerate(own, end)}
            longer += [Chunk(request, place, place + 1) for place in (start, *request.guessed)]
        return longer

    def following(self, chunks: list[Chunk]) -> list[Chunk]:
        """The decode step after this one, if it can be planned before this one's tokens are known."""
        requests = [chunk.request for chunk in chunks]
        steady = requests == self.running and all(
            not request.finished and request.plans_ahead and self.blocks.grow(request, awaited=1)
            for request in requests
        )
        return [Chunk(request, end, end + 1) for request, _, end in chunks] if steady else []

    def _make_room(self) -> None:
        """Gives running requests blocks for their new tokens. The youngest yield theirs, to be recomputed."""
        index = 0
        while index < len(self.running):
            if self.blocks.grow(self.running[index]):
                index += 1
                continue
            youngest = self.running.pop()
            self.blocks.release(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1

    def _admissions(self, chunks: list[Chunk], has_features: HasFeatures) -> Iterator[Request[Any]]:
        """A request that waits for its images keeps its place, while later ones take the other places."""
        for request in list(itertools.islice(self.waiting, self._max_num_seqs - len(self.running))):
            # One that has an image which is being read waits, and then finds it in the prefix cache.
            read = {image.key for r, start, end in chunks for image in r.prompt.images_in(start, end)}
            if read and any(not self._on_gpu or image.key in read for image in request.prompt.images):
                continue
            hits = self.blocks.cached_blocks(request)
            unread = request.prompt.images_in(len(hits) * BLOCK_SIZE, len(request.token_ids))
            if not has_features(request, unread):
                continue
            if not self.blocks.admit(request, hits):
                return
            if request.num_cached is None:
                request.num_cached = request.num_computed
            self.waiting.remove(request)
            self.running.append(request)
            yield request
