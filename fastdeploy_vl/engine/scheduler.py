"""Decides which tokens each step computes: first come, first served. It touches no tensor."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from fastdeploy_vl.engine.blocks import BlockManager
from fastdeploy_vl.engine.drafts import STEP_ROWS, choose_draft_counts
from fastdeploy_vl.engine.request import Chunk, Request
from fastdeploy_vl.inputs.prompt import PromptImage
from fastdeploy_vl.ops.step import BLOCK_SIZE

# A request gets at most this many rows of logits in a step. Scoring wants one for every token, and each is
# as wide as the vocabulary.
MAX_LOGIT_ROWS = 64
# On the CPU, a prefill delays the replies that are being decoded. So one chunk of a prompt with images may
# then take only this share of the time that encoding those images took.
_CHUNK_TIME_SHARE = 1 / 25
_MIN_CHUNK_TOKENS = 96  # A smaller chunk would be bound by memory bandwidth.

# This tells whether a request holds these images' features. If not, the call may queue them for encoding.
HasFeatures: TypeAlias = Callable[[Request[Any], list[PromptImage]], bool]


class Scheduler:
    """Schedules with chunked prefill, and preempts the youngest requests when the KV cache is full."""

    def __init__(
        self,
        blocks: BlockManager,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        *,
        on_gpu: bool = False,
    ) -> None:
        """With `on_gpu`, prompts with images are prefilled together, and their chunks are not shortened.

        That is because a GPU's step costs much the same whatever it holds.
        """
        self.blocks = blocks
        self._on_gpu = on_gpu
        self._max_num_seqs = max_num_seqs
        self._token_budget = max_num_batched_tokens
        self.waiting: deque[Request[Any]] = deque()
        self.running: list[Request[Any]] = []  # The oldest comes first.
        self.preemptions = 0
        self.seconds_per_token = math.inf  # This was measured in the latest prefill.

    def retire(self) -> None:
        """Drops the requests that are over, and frees their blocks."""
        finished = [request for request in self.running if request.finished]
        for request in finished:
            self.running.remove(request)
            self.blocks.release(request)
        self.waiting = deque(request for request in self.waiting if not request.finished)

    def schedule(self, has_features: HasFeatures) -> list[Chunk]:
        """Returns the next step's chunks, first those of running requests and then those of new ones.

        There are none only if all requests wait for features, given that each fits the KV cache alone.
        """
        self._make_room()
        streaming = any(len(request.token_ids) > len(request.prompt.token_ids) for request in self.running)
        chunks: list[Chunk] = []
        budget = self._token_budget
        # Admission is lazy, so it sees the chunks so far, and stops when the budget is spent.
        for request in itertools.chain(self.running[:], self._admit_waiting(chunks, has_features)):
            max_tokens = budget
            if streaming and request.encoding_seconds and not self._on_gpu:
                max_tokens = min(budget, self._max_chunk_beside_streams(request))
            start = request.num_computed
            end = min(len(request.token_ids), start + max_tokens, request.next_logits + MAX_LOGIT_ROWS)
            chunks.append(Chunk(request, start, end))
            budget -= end - start
            if not budget:
                break
        return chunks

    def _max_chunk_beside_streams(self, request: Request[Any]) -> int:
        """Returns how many tokens of a prompt with images a step may take, while other replies wait."""
        affordable = request.encoding_seconds * _CHUNK_TIME_SHARE / self.seconds_per_token
        return max(int(affordable), _MIN_CHUNK_TOKENS)

    def with_drafts(self, chunks: list[Chunk], row_cost: float) -> list[Chunk]:
        """Adds speculative decoding to a decode step: a chunk for each draft token that is likely to pay.

        `row_cost` is the time that one more token adds to a step, as a share of a step with a single token.
        """
        max_rows = min(max(STEP_ROWS), self._max_num_seqs, self._token_budget)
        if len(chunks) >= max_rows or not all(chunk.decoding for chunk in chunks):
            return chunks
        proposals = []
        probabilities = []
        for chunk in chunks:
            drafts = chunk.request.propose_drafts(max_rows - 1) if chunk.logit_count else []
            proposals.append([token for token, _ in drafts])
            probabilities.append([probability for _, probability in drafts])
        counts = choose_draft_counts(probabilities, max_rows, row_cost)

        extended = []
        for chunk, tokens, count in zip(chunks, proposals, counts, strict=True):
            request = chunk.request
            request.draft_tokens = {}
            if count and self.blocks.grow(request, lookahead=count):
                request.draft_tokens = dict(enumerate(tokens[:count], start=chunk.end))
            extended.append(chunk)
            for position in request.draft_tokens:
                extended.append(Chunk(request, position, position + 1))
        return extended

    def plan_ahead(self, chunks: list[Chunk]) -> list[Chunk]:
        """Returns the decode step after this one, if it can be planned before this one's tokens are known."""
        requests = [chunk.request for chunk in chunks]
        if requests != self.running:
            return []
        for request in requests:
            if request.finished or not request.plans_ahead:
                return []
            if not self.blocks.grow(request, lookahead=1):
                return []
        return [Chunk(request, end, end + 1) for request, _, end in chunks]

    def _make_room(self) -> None:
        """Gives running requests blocks for their new tokens, and preempts others if there are too few."""
        index = 0
        while index < len(self.running):
            if self.blocks.grow(self.running[index]):
                index += 1
            else:
                self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        """Takes the youngest running request's blocks. It will be recomputed."""
        youngest = self.running.pop()
        self.blocks.release(youngest)
        self.waiting.appendleft(youngest)
        self.preemptions += 1

    def _admit_waiting(self, chunks: list[Chunk], has_features: HasFeatures) -> Iterator[Request[Any]]:
        """Moves waiting requests to `running`, and yields each.

        A request that waits for its images keeps its place, while later ones take the other places.
        """
        free_slots = self._max_num_seqs - len(self.running)
        for request in list(itertools.islice(self.waiting, free_slots)):
            if self._waits_for_other_images(request, chunks):
                continue
            prefix_blocks = self.blocks.cached_blocks(request)
            uncached_images = request.prompt.images_in(
                len(prefix_blocks) * BLOCK_SIZE, len(request.token_ids)
            )
            if not has_features(request, uncached_images):
                continue
            if not self.blocks.admit(request, prefix_blocks):
                return
            if request.num_cached is None:
                request.num_cached = request.num_computed
            self.waiting.remove(request)
            self.running.append(request)
            yield request

    def _waits_for_other_images(self, request: Request[Any], chunks: list[Chunk]) -> bool:
        """Tells whether a request must let the prefill of the images in these chunks go first."""
        keys = {image.key for other, start, end in chunks for image in other.prompt.images_in(start, end)}
        if not keys:
            return False
        if self._on_gpu:
            # A request with one of the same images waits, and then finds it in the prefix cache.
            return any(image.key in keys for image in request.prompt.images)
        return bool(request.prompt.images)  # The CPU prefills one request's images at a time.
