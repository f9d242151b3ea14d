"""Something scarce that requests share, such as places in the queue. Only the event loop may use it."""

import contextlib
from collections.abc import Iterator

from fastdeploy_vl.protocol.errors import ApiError

HELD_UNIT = "bytes with its images' files and its reply"


class Budget:
    def __init__(self, total: int, unit: str, complaint: str = "") -> None:
        self.total, self.used, self.unit, self.complaint = total, 0, unit, complaint

    @contextlib.contextmanager
    def share(self) -> Iterator["Share"]:
        """What a request takes, given back on leaving."""
        share = Share(self)
        try:
            yield share
        finally:
            self.used -= share.amount


class Share:
    def __init__(self, budget: Budget) -> None:
        self._budget, self.most, self.amount = budget, budget.total, 0

    def take(self, amount: int) -> None:
        if self.amount + amount > self._budget.total:  # no retry could succeed
            raise ApiError(
                413, f"the request is too large: the limit is {self._budget.total:,} {self._budget.unit}"
            )
        if self._budget.used + amount > self._budget.total:
            raise ApiError(429, f"{self._budget.complaint}; try again shortly", "queue_full")
        self._budget.used += amount
        self.amount += amount
