"""Counts what requests share, such as places in the queue or memory. Only the event loop may use it."""

import contextlib
from collections.abc import Iterator

from fastdeploy_vl.protocol.errors import ApiError

# This is the `unit` of the budget for the memory that requests hold.
HELD_UNIT = "bytes with its images' files and its reply"


class Budget:
    """A limited amount of something, from which each request takes a share."""

    def __init__(self, total: int, unit: str, complaint: str = "") -> None:
        """`unit` follows `total` in the message of a 413, and `complaint` begins the message of a 429."""
        self.total = total
        self.used = 0
        self.unit = unit
        self.complaint = complaint

    @contextlib.contextmanager
    def share(self) -> Iterator["Share"]:
        """Opens an empty share. What it has taken is given back when the block ends."""
        share = Share(self)
        try:
            yield share
        finally:
            self.used -= share.amount


class Share:
    """The part of a budget that one request holds."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.max_amount = budget.total
        self.amount = 0

    def take(self, amount: int) -> None:
        """Takes more. Raises a 429 if the budget is full for now, and a 413 if no retry could succeed."""
        budget = self._budget
        if self.amount + amount > budget.total:
            raise ApiError(413, f"the request is too large: the limit is {budget.total:,} {budget.unit}")
        if budget.used + amount > budget.total:
            raise ApiError(429, f"{budget.complaint}; try again shortly", "queue_full")
        budget.used += amount
        self.amount += amount
