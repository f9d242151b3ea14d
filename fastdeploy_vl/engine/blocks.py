"""Allocates the blocks of the KV cache, and keeps the prefix cache, which finds blocks by content."""

import hashlib
import math
from array import array
from collections import OrderedDict
from typing import Any

from fastdeploy_vl.engine.request import Request
from fastdeploy_vl.ops.step import BLOCK_SIZE


class BlockManager:
    """Hands out blocks by their numbers. Requests whose tokens begin alike share blocks."""

    def __init__(self, count: int, *, prefix_caching: bool) -> None:
        self.count = count
        self._prefix_caching = prefix_caching
        self._ref_counts = [0] * count
        # These free blocks hold nothing. They form a stack, so that the fewest pages are ever touched.
        self._blank = list(reversed(range(count)))
        # These free blocks are still in the prefix cache. The oldest comes first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def cached_blocks(self, request: Request[Any]) -> list[int]:
        """Returns the blocks of the prefix cache that hold the beginning of a waiting request's tokens."""
        if not self._prefix_caching:
            return []
        hits = []
        for index in range(request.next_logits // BLOCK_SIZE):
            block = self._block_by_hash.get(_block_hash(request, index))
            if block is None:
                break
            hits.append(block)
        return hits

    def admit(self, request: Request[Any], hits: list[int]) -> bool:
        """Gives a request its `cached_blocks` and blocks for all its other tokens, or else nothing."""
        missing = _blocks_needed(request) - len(hits)
        free_hits = sum(block in self._evictable for block in hits)
        if missing > self.free - free_hits:
            return False
        for block in hits:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1
        request.blocks = hits
        request.num_computed = len(hits) * BLOCK_SIZE
        return self.grow(request)

    def grow(self, request: Request[Any], lookahead: int = 0) -> bool:
        """Gives a request blocks for its tokens and `lookahead` more. Returns False if too few are free."""
        missing = _blocks_needed(request, lookahead) - len(request.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            block = self._blank.pop() if self._blank else self._evict()
            self._ref_counts[block] = 1
            request.blocks.append(block)
        return True

    def mark_computed(self, request: Request[Any], end: int) -> None:
        """Notes that the tokens up to `end` are written. Only now do full blocks enter the prefix cache."""
        if self._prefix_caching:
            for index in range(request.num_computed // BLOCK_SIZE, end // BLOCK_SIZE):
                digest = _block_hash(request, index)
                block = request.blocks[index]
                cached_block = self._block_by_hash.setdefault(digest, block)
                if cached_block == block:
                    self._hash_by_block[block] = digest
        request.num_computed = end

    def release(self, request: Request[Any]) -> None:
        """Takes all of a request's blocks back."""
        # A prefix's last blocks are useless without its first ones, so they are to be evicted first.
        for block in reversed(request.blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._blank.append(block)
        request.blocks = []
        request.num_computed = 0

    def _evict(self) -> int:
        """Removes the oldest free block from the prefix cache, and returns it."""
        block, _ = self._evictable.popitem(last=False)
        digest = self._hash_by_block.pop(block)
        del self._block_by_hash[digest]
        return block


def _blocks_needed(request: Request[Any], lookahead: int = 0) -> int:
    return math.ceil((len(request.token_ids) + lookahead) / BLOCK_SIZE)


def _block_hash(request: Request[Any], index: int) -> bytes:
    """Hashes the cache scope, all tokens up to the block's end, and their images with their positions."""
    hashes = request.block_hashes
    while len(hashes) <= index:
        start = len(hashes) * BLOCK_SIZE
        end = start + BLOCK_SIZE
        parent = hashes[-1] if hashes else hashlib.sha256(request.prompt.cache_scope).digest()
        digest = hashlib.sha256(parent)
        digest.update(array("i", request.token_ids[start:end]))
        for image in request.prompt.images_in(start, end):
            digest.update(image.key + image.start.to_bytes(4, "little"))
        hashes.append(digest.digest())
    return hashes[index]
