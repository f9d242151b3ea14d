"""Who holds which block of the KV cache, and which blocks can be found again by their content."""

import hashlib
import math
from array import array
from collections import OrderedDict
from typing import Any

from fastdeploy_vl.engine.request import Request
from fastdeploy_vl.ops.step import BLOCK_SIZE


class BlockManager:
    def __init__(self, count: int, *, prefix_caching: bool) -> None:
        self.count, self._prefix_caching = count, prefix_caching
        self._holders = [0] * count
        self._blank = list(reversed(range(count)))  # a stack, so that the fewest pages are ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but still findable, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def cached_blocks(self, request: Request[Any]) -> list[int]:
        """Those that hold a beginning of a waiting request's tokens."""
        hits = []
        for index in range(request.next_logits // BLOCK_SIZE if self._prefix_caching else 0):
            if (block := self._by_hash.get(_block_hash(request, index))) is None:
                break
            hits.append(block)
        return hits

    def admit(self, request: Request[Any], hits: list[int]) -> bool:
        """Gives a request its `cached_blocks` and blocks for all its other tokens, or else nothing."""
        if _needed(request) - len(hits) > self.free - sum(block in self._idle for block in hits):
            return False
        for block in hits:
            self._idle.pop(block, None)
            self._holders[block] += 1
        request.blocks, request.num_computed = hits, len(hits) * BLOCK_SIZE
        return self.grow(request)

    def grow(self, request: Request[Any], awaited: int = 0) -> bool:
        """Makes room for all of a request's tokens and the `awaited` ones, if there is any."""
        missing = _needed(request, awaited) - len(request.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            block = self._blank.pop() if self._blank else self._evict()
            self._holders[block] = 1
            request.blocks.append(block)
        return True

    def mark_computed(self, request: Request[Any], end: int) -> None:
        """Blocks become findable only now, once they are full and written."""
        for index in range(
            request.num_computed // BLOCK_SIZE, end // BLOCK_SIZE if self._prefix_caching else 0
        ):
            digest, block = _block_hash(request, index), request.blocks[index]
            if self._by_hash.setdefault(digest, block) == block:
                self._hash_of[block] = digest
        request.num_computed = end

    def release(self, request: Request[Any]) -> None:
        for block in reversed(request.blocks):  # a tail is useless without its head, so it goes first
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
        request.blocks, request.num_computed = [], 0

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hash_of.pop(block)]
        return block


def _needed(request: Request[Any], awaited: int = 0) -> int:
    return math.ceil((len(request.token_ids) + awaited) / BLOCK_SIZE)


def _block_hash(request: Request[Any], index: int) -> bytes:
    """Covers the cache scope, all tokens up to the block's end, and their images with their places."""
    hashes = request.block_hashes
    while len(hashes) <= index:
        start = len(hashes) * BLOCK_SIZE
        digest = hashlib.sha256(hashes[-1] if hashes else hashlib.sha256(request.prompt.cache_scope).digest())
        digest.update(array("i", request.token_ids[start : start + BLOCK_SIZE]))
        for image in request.prompt.images_in(start, start + BLOCK_SIZE):
            digest.update(image.key + image.start.to_bytes(4, "little"))
        hashes.append(digest.digest())
    return hashes[index]
