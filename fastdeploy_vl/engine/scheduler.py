"""Decides which tokens each step computes. First come, first served; it touches no tensor."""

from collections import deque
from typing import Any

from fastdeploy_vl.engine.blocks import BlockManager
from fastdeploy_vl.engine.request import Chunk, Request

MAX_LOGIT_ROWS = 64  # per request and step: scoring wants a vocabulary-wide row for every token


class Scheduler:
    def __init__(self, blocks: BlockManager, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self.blocks = blocks
        self._max_num_seqs, self._token_budget = max_num_seqs, max_num_batched_tokens
        self.waiting: deque[Request[Any]] = deque()
        self.running: list[Request[Any]] = []  # oldest first
        self.preemptions = 0

    def retire(self) -> None:
        """Drops the requests that are over, and frees their blocks."""
        for request in [request for request in self.running if request.finished]:
            self.running.remove(request)
            self.blocks.release(request)
        self.waiting = deque(request for request in self.waiting if not request.finished)

    def schedule(self) -> list[Chunk]:
        """Never empty while there are requests, given that each fits the cache alone."""
        self._make_room()
        chunks: list[Chunk] = []
        budget = self._token_budget
        while budget and (len(chunks) < len(self.running) or self._admit(chunks)):
            request = self.running[len(chunks)]
            start = request.num_computed
            end = min(len(request.token_ids), start + budget, request.next_logits + MAX_LOGIT_ROWS)
            chunks.append(Chunk(request, start, end))
            budget -= end - start
        return chunks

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

    def _admit(self, chunks: list[Chunk]) -> bool:
        if not self.waiting or len(self.running) >= self._max_num_seqs:
            return False
        # One request's images per step: its first token does not wait for the others' towers, and
        # those with the same image then find it in the prefix cache.
        if self.waiting[0].prompt.images and any(r.prompt.images_in(start, end) for r, start, end in chunks):
            return False
        if not self.blocks.admit(request := self.waiting[0]):
            return False
        if request.num_cached is None:
            request.num_cached = request.num_computed
        self.running.append(self.waiting.popleft())
        return True
