"""Notices a reply that has begun to repeat itself without end."""

import re

_CHECK_EVERY = 100  # characters
_WINDOWS = [150 << doublings for doublings in range(9)]
_CELL = re.compile(r"<(?:[felux]cel|t[dh])\b")
_MARKUP = re.compile(r"</?[a-z]+>|\\+[a-z]+|&[a-z]+;")
_BOX = re.compile(r'"bbox"\s*:\s*\[[^\]]{0,200}\]|(?:<loc_\d+>){4}')
_NUMBER = re.compile(r"(?<!\d)(\d{1,9})(?!\d)")
_BOUNDARY = re.compile(r'(?<!\\)["\]]\s*\}|</tr>|<nl>|[.!?。]\s|\n')

# Pages really hold runs of cells, zeros and dots, so those must be longer than a page has room for.
_MOST_CELLS = 2000
_MOST_FILLER = 4000  # characters without a word
_MOST_PROSE = 1000
_MOST_ELEMENTS = 100  # that differ in their boxes alone
_MOST_DOTS = 1500  # or dashes, or underscores
_MOST_COUNTED = 500  # numbers in even steps, with the same text between them
_KEPT_COUNTED = 10
_VARIED, _LEAST_PHRASES = 5000, 48  # in so many characters of prose, the different runs of three words
_WATCHED = 2 * _WINDOWS[-1]  # the end of a reply that is looked at, so that time is linear in its length


class RepetitionGuard:
    """Takes a reply as it comes. `text` is the reply, less any repeats that were found."""

    def __init__(self) -> None:
        self.repeated = False
        self._past: list[str] = []
        self._recent, self._new, self._checks = "", "", 0

    @property
    def text(self) -> str:
        return "".join([*self._past, self._recent, self._new])

    def add(self, text: str) -> bool:
        """Whether to stop the reply."""
        for start in range(0, len(text), _CHECK_EVERY):  # so that the size of the pieces hardly matters
            if self.repeated:
                break
            self._new += text[start : start + _CHECK_EVERY]
            if len(self._new) >= _CHECK_EVERY:
                self._checks += 1
                self._check(leniency=1, thorough=self._checks % 10 == 0)
        return self.repeated

    def finish(self, cut_off: bool) -> None:
        """A reply that ran out of tokens amid repeats is suspect much sooner."""
        if not self.repeated:
            self._check(leniency=0.2 if cut_off else 1, thorough=True)

    def _check(self, leniency: float, thorough: bool) -> None:
        text, self._new = self._recent + self._new, ""
        end = _end_of_sound_text(text, leniency)
        if thorough:
            end = (
                end
                or _end_of_sound_elements(text, leniency)
                or _end_before_counting(text)
                or _end_before_variations(text)
            )
        self._recent, self.repeated = text[:end] if end else text, bool(end)
        if len(self._recent) > _WATCHED + _WINDOWS[-2]:
            self._past.append(self._recent[:-_WATCHED])
            self._recent = self._recent[-_WATCHED:]


def _tails(text: str) -> list[tuple[int, int]]:
    """Each (start, period) of an ending that is one unit at least three times over."""
    found: dict[int, int] = {}
    for window in (window for window in _WINDOWS if window <= len(text)):
        tail = text[-window:]
        period = tail.find(tail[: window // 2], 1)
        if 0 < period <= window // 3 and period not in found and tail[period:] == tail[:-period]:
            start = len(text) - window
            for step in (256, 1):
                while (
                    start >= step
                    and text[start - step : start] == text[start - step + period : start + period]
                ):
                    start -= step
            found[period] = start
    return [(start, period) for period, start in found.items()]


def _end_of_sound_text(text: str, leniency: float) -> int | None:
    for start, period in _tails(text):
        length, twice = len(text) - start, text[start : start + 2 * period]
        unit, cut = twice[:period], start + period
        if cells := len(_CELL.findall(twice + unit)) - len(_CELL.findall(twice)):
            endless = (
                length // period * cells >= _MOST_CELLS * leniency or length >= 16 * _MOST_PROSE * leniency
            )
        elif any(
            map(
                str.isalpha,
                _MARKUP.sub("", (twice + unit)[unit.find("\\") if "\\" in unit else 0 :][:period]),
            )
        ):
            endless = length >= max(_MOST_PROSE * leniency, 5 * period)
        else:
            endless = length >= (_MOST_FILLER if unit.strip(" ._-·…") else _MOST_DOTS) * leniency
        if endless:
            # The unit may begin anywhere, so go on to where an element, a row or a sentence ends.
            ends = (match.end() for match in _BOUNDARY.finditer(text, start, cut + period))
            return next((end for end in ends if end >= cut), cut)
    return None


def _end_of_sound_elements(text: str, leniency: float) -> int | None:
    """For a layout whose elements repeat while their boxes creep on."""
    if text.count('"bbox"') + text.count("<loc_") // 4 < _MOST_ELEMENTS * leniency:
        return None
    boxes = list(_BOX.finditer(text))
    masked = _BOX.sub("\0", text[: boxes[-1].end()]) if boxes else ""
    for start, period in _tails(masked):
        if masked.count("\0", start) >= _MOST_ELEMENTS * leniency:
            return boxes[masked.count("\0", 0, start + period)].start()
    return None


def _end_before_counting(text: str) -> int | None:
    """For a reply that counts on. A table's rows may: they have the limit of cells."""
    pieces = _NUMBER.split(text[-_WINDOWS[-1] :])[:-3]  # the last number may be unfinished
    for numbers in (1, 2, 3):  # in a unit
        period, start = 2 * numbers, len(pieces) - 2 * numbers
        if start < period * _MOST_COUNTED:
            break

        def step(index: int, period: int = period) -> object:
            before, after = pieces[index - period], pieces[index]
            return int(after) - int(before) if index % 2 else before == after

        steps = {index % period: step(index) for index in range(start, len(pieces))}
        while start > period and step(start - 1) == steps[(start - 1) % period]:
            start -= 1
        unit, units = "".join(pieces[-period:]), (len(pieces) - start) // period
        counts = all(steps[i] for i in range(0, period, 2)) and any(steps[i] for i in range(1, period, 2))
        if counts and units >= (_MOST_CELLS if _CELL.search(unit) else _MOST_COUNTED):
            kept = start + period * (_KEPT_COUNTED - 1)
            return max(len(text) - _WINDOWS[-1], 0) + sum(map(len, pieces[: kept + kept % 2]))
    return None


def _end_before_variations(text: str) -> int | None:
    """For a loop whose turns differ a little: a long stretch of prose that is made of a few phrases."""
    stretch = text[-_VARIED:]
    if (
        len(stretch) < _VARIED
        or _CELL.search(stretch)
        or sum(map(str.isalpha, _MARKUP.sub("", stretch))) < _VARIED / 3
    ):
        return None
    words = list(re.finditer(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+", text[-2 * _VARIED :]))[:-1]
    phrases = [(a[0], b[0], c[0]) for a, b, c in zip(words, words[1:], words[2:], strict=False)]
    offset = max(len(text) - 2 * _VARIED, 0)
    looped = {
        phrase
        for word, phrase in zip(words, phrases, strict=False)
        if offset + word.start() > len(text) - _VARIED
    }
    if not 0 < len(looped) < _LEAST_PHRASES or len(phrases) < 10 * len(looped):
        return None
    first = next((index + 1 for index in reversed(range(len(phrases))) if phrases[index] not in looped), 0)
    boundary = _BOUNDARY.search(text, start := offset + words[first].start(), start + 200)
    return boundary.end() if boundary else offset + words[first + 2].end()
