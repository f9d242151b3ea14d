"""Watches a reply as it streams in, and stops it when it has begun to repeat itself without end."""

import functools

from fastdeploy_vl.documents.backends import loops
from fastdeploy_vl.documents.backends.table_loops import TableWatcher

# The reply is checked whenever this many characters have come, whatever the size of its chunks.
_CHECK_INTERVAL = 100
# The slower rules run only at every tenth check.
_CHECKS_PER_THOROUGH_CHECK = 10
# A reply that ran out of tokens amid repeats is suspect much sooner, so its limits are scaled by this.
# The limits on a table's rows are not, since a long table is just what runs out of tokens.
_CUT_OFF_LIMIT_SCALE = 0.2
# The rules see this many characters at the end of a reply, so that time is linear in its length.
_WATCHED_LENGTH = 2 * loops.MAX_WINDOW
# Older text is set aside only when the watched text has grown to this length, which saves copying.
_MAX_WATCHED_LENGTH = _WATCHED_LENGTH + loops.MAX_WINDOW // 2


class RepetitionGuard:
    """Collects a reply, and cuts off the loop if it runs into one. `repeated` tells whether it did."""

    def __init__(self) -> None:
        self.repeated = False
        # The reply is these three, in this order.
        self._set_aside: list[str] = []
        self._watched = ""
        self._unchecked = ""
        self._num_checks = 0
        self._tables = TableWatcher()

    @property
    def text(self) -> str:
        """The reply so far, without the repeats that were found."""
        return "".join([*self._set_aside, self._watched, self._unchecked])

    def add(self, text: str) -> bool:
        """Takes the next chunk of the reply, and returns whether the reply should be stopped."""
        for start in range(0, len(text), _CHECK_INTERVAL):
            if self.repeated:
                break
            self._unchecked += text[start : start + _CHECK_INTERVAL]
            if len(self._unchecked) >= _CHECK_INTERVAL:
                self._num_checks += 1
                thorough = self._num_checks % _CHECKS_PER_THOROUGH_CHECK == 0
                self._check(limit_scale=1, thorough=thorough)
        return self.repeated

    def finish(self, cut_off: bool) -> None:
        """Checks the reply's end. `cut_off` says that the reply ran out of tokens."""
        if not self.repeated:
            limit_scale = _CUT_OFF_LIMIT_SCALE if cut_off else 1
            self._check(limit_scale, thorough=True)

    def _check(self, limit_scale: float, thorough: bool) -> None:
        self._tables.add(self._unchecked)
        self._watched += self._unchecked
        self._unchecked = ""
        if self._tables.cut is not None:
            # A table's loop may have begun in the text that was set aside.
            self.repeated = True
            self._watched = self.text[: self._tables.cut]
            self._set_aside = []
            return

        cut = self._find_cut(limit_scale, thorough)
        if cut is not None:
            self.repeated = True
            self._watched = self._watched[:cut]
        if len(self._watched) > _MAX_WATCHED_LENGTH:
            self._set_aside.append(self._watched[:-_WATCHED_LENGTH])
            self._watched = self._watched[-_WATCHED_LENGTH:]

    def _find_cut(self, limit_scale: float, thorough: bool) -> int | None:
        """Returns where the first rule that finds a loop would cut the watched text."""
        text = self._watched
        ends_in_table = functools.partial(self._tables.ends_in_table, limit_scale=limit_scale)
        cut = loops.find_exact_loop(text, limit_scale, ends_in_table)
        if cut is not None or not thorough:
            return cut
        return (
            loops.find_element_loop(text, limit_scale)
            or loops.find_counting_loop(text, ends_in_table)
            or loops.find_varying_loop(text, ends_in_table)
            or loops.find_mutating_loop(text, ends_in_table)
        )
