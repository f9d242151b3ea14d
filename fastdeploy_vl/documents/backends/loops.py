"""Rules that find a loop at the end of a reply, unless the loop is a table, which `table_loops` judges.

Each `find_*` function returns the position at which to cut the text so that the loop's beginning stays, or
None if the text does not end in its kind of loop. `limit_scale` multiplies a rule's limits.
`ends_in_table` tells whether a given number of characters at the end of the text are a table.

A loop's unit is the piece of text that repeats.
"""

import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

# Repeats are looked for in the last 150 characters, the last 300, and so on up to the last 38,400.
_WINDOWS = [150 * 2**doublings for doublings in range(9)]
MAX_WINDOW = _WINDOWS[-1]
# A window is periodic if it holds its unit this many times.
_MIN_UNITS_IN_WINDOW = 3
# A loop's start is searched for in blocks of these lengths, since long blocks are compared much faster.
_SEARCH_STEPS = (4096, 256, 16, 1)

# Real pages repeat things too, so each of these limits is more than a page has reason or room for.
_MAX_PHRASE_CHARACTERS = 1000  # of a repeating phrase
_MAX_PHRASE_REPEATS = 5  # of a phrase so long that fewer would exceed the limit of characters
_MAX_WORDLESS_CHARACTERS = 4000  # of zeros, symbols or markup
_MAX_LEADER_CHARACTERS = 1500  # of dots, dashes or underscores, which fill one line at most
_MAX_EQUAL_ELEMENTS = 100  # of a layout, which differ only in their boxes
_MAX_REPEATS_OF_A_BOX = 3  # of an element with the very same box, which a page cannot have twice
_MAX_COUNTED_UNITS = 500  # whose numbers go in even steps, with the same text between them

# A counting loop often grows out of a real list, so this many of its units stay.
_KEPT_COUNTED_UNITS = 10
# A unit such as "Item 7: see page 19." may have this many numbers.
_MAX_NUMBERS_IN_UNIT = 3

# Prose is judged by the word trigrams in its last 5,000 characters, where real prose has several hundred.
_VARIETY_WINDOW = 5000
_MIN_DISTINCT_TRIGRAMS = 48
# A loop uses each trigram this often on average, unlike a text that just has few spaces.
_MIN_USES_PER_TRIGRAM = 10
# With fewer letters than a third of the window, the text is numbers or markup, which may well be monotonous.
_MIN_PROSE_LETTERS = _VARIETY_WINDOW / 3
# A varying loop is cut at the end of its first sentence, if that comes within this many characters.
_MAX_SENTENCE_CHARACTERS = 200

# DeepSeek-OCR's block is judged by its last 4,000 characters. Prose compresses to about 0.45 of its size.
_MUTATION_WINDOW = 4000
_MIN_COMPRESSED_SHARE = 0.13
# A window that compresses so well has room for no more sound text than this, which stays.
_KEPT_BEFORE_MUTATIONS = 1000
# With a larger share of dots and dashes, the window is a table of contents or a form.
_MAX_LEADER_SHARE = 0.25

_LEADER_CHARACTERS = " ._-·…"
_LEADER = re.compile(f"[{re.escape(_LEADER_CHARACTERS)}]{{6,}}")
# This matches a tag, a LaTeX command or an HTML entity, whose letters are not words.
_MARKUP = re.compile(r"</?[a-z]+>|\\+[a-z]+|&[a-z]+;")
# This matches an element's box in dots.ocr's JSON, in DocTags or from DeepSeek-OCR, but not a table cell's.
_BOX = re.compile(
    r'"bbox"\s*:\s*\[[^\]]{0,200}\]'
    r"|(?<!cel>)(?<!hed>)(?:<loc_\d+>){4}"
    r"|<\|det\|>[^<]{0,200}<\|/det\|>"
)
_BOX_PLACEHOLDER = "\0"
_NUMBER = re.compile(r"(?<!\d)(\d{1,9})(?!\d)")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+")
# This matches the end of a JSON element, a table row, a sentence or a line.
_BOUNDARY = re.compile(r'(?<!\\)["\]]\s*\}|</tr>|<nl>|[.!?。]\s|\n')

# This is the text since the previous number, and then a number's digits.
_Numbered = tuple[str, str]
_EndsInTable = Callable[[int], bool]


class _PeriodicTail(NamedTuple):
    """An ending of a text that is one unit over and over."""

    start: int
    period: int  # the unit's length


def find_exact_loop(text: str, limit_scale: float, ends_in_table: _EndsInTable) -> int | None:
    """Finds a unit that repeats character for character, and cuts after the first one."""
    for start, period in _periodic_tails(text):
        unit = text[start : start + period]
        length = len(text) - start
        if not ends_in_table(length) and _repeats_too_long(unit, length, limit_scale):
            return _end_of_first_unit(text, start, period)
    return None


def _periodic_tails(text: str) -> list[_PeriodicTail]:
    """Returns the text's periodic endings, one for each period that a window shows."""
    start_by_period: dict[int, int] = {}
    for window in _WINDOWS:
        if window > len(text):
            break
        tail = text[-window:]
        # If the tail is periodic, its first half occurs again one period later.
        period = tail.find(tail[: window // 2], 1)
        if not 0 < period <= window // _MIN_UNITS_IN_WINDOW or period in start_by_period:
            continue
        if tail[period:] == tail[:-period]:
            start_by_period[period] = _extend_backwards(text, len(text) - window, period)
    return [_PeriodicTail(start, period) for period, start in start_by_period.items()]


def _extend_backwards(text: str, start: int, period: int) -> int:
    """Returns where the repeats begin, given that the text is periodic from `start` on."""
    for step in _SEARCH_STEPS:
        while start >= step:
            block = text[start - step : start]
            if not text.startswith(block, start - step + period):
                break
            start -= step
    return start


def _repeats_too_long(unit: str, length: int, limit_scale: float) -> bool:
    """Tells whether `length` characters of this unit are more than a real page would have."""
    if _BOX.search(unit * 2):  # The unit may begin in the middle of a box.
        return length >= _MAX_REPEATS_OF_A_BOX * len(unit)
    if _has_words(unit):
        return length >= _MAX_PHRASE_CHARACTERS * limit_scale and length >= _MAX_PHRASE_REPEATS * len(unit)
    if unit.strip(_LEADER_CHARACTERS):
        return length >= _MAX_WORDLESS_CHARACTERS * limit_scale
    return length >= _MAX_LEADER_CHARACTERS * limit_scale


def _has_words(unit: str) -> bool:
    """Tells whether a repeating unit has any letter outside markup."""
    # The unit may begin in the middle of a LaTeX command, so it is rotated to begin at a backslash.
    before, backslash, after = unit.partition("\\")
    return _count_letters(backslash + after + before) > 0


def _count_letters(text: str) -> int:
    """Counts the letters outside markup."""
    return sum(map(str.isalpha, _MARKUP.sub("", text)))


def _end_of_first_unit(text: str, start: int, period: int) -> int:
    """Returns where a loop's first unit ends, or the boundary that follows within one more unit.

    The unit may begin anywhere, and a cut at a boundary leaves an element, a row or a sentence whole.
    """
    unit_end = start + period
    for boundary in _BOUNDARY.finditer(text, start, unit_end + period):
        if boundary.end() >= unit_end:
            return boundary.end()
    return unit_end


def find_element_loop(text: str, limit_scale: float) -> int | None:
    """Finds a layout whose elements repeat while their boxes move on, and cuts before the first repeat."""
    max_elements = _MAX_EQUAL_ELEMENTS * limit_scale
    # Counting is much faster than matching, and rules out most replies. A box has four <loc_N> tokens.
    if text.count('"bbox"') + text.count("<loc_") // 4 + text.count("<|det|>") < max_elements:
        return None
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    without_boxes = _BOX.sub(_BOX_PLACEHOLDER, text[: boxes[-1].end()])
    for start, period in _periodic_tails(without_boxes):
        if without_boxes.count(_BOX_PLACEHOLDER, start) >= max_elements:
            num_kept = without_boxes.count(_BOX_PLACEHOLDER, 0, start + period)
            return boxes[num_kept].start()
    return None


def find_counting_loop(text: str, ends_in_table: _EndsInTable) -> int | None:
    """Finds a unit that repeats while its numbers count up or down, and cuts after the first few."""
    window_start = max(len(text) - MAX_WINDOW, 0)
    pieces = _NUMBER.split(text[window_start:])
    # The last number is left out, since it may be unfinished.
    numbers: list[_Numbered] = list(zip(pieces[0::2], pieces[1::2], strict=False))[:-1]

    for numbers_in_unit in range(1, _MAX_NUMBERS_IN_UNIT + 1):
        if len(numbers) // numbers_in_unit <= _MAX_COUNTED_UNITS:
            break
        first = _start_of_counting(numbers, numbers_in_unit)
        num_units = (len(numbers) - first) // numbers_in_unit
        if num_units < _MAX_COUNTED_UNITS:
            continue
        loop_start = window_start + _length_of(numbers[:first])
        if not ends_in_table(len(text) - loop_start):
            # The unit before `first` is the one that the counting starts from, so it is one of those kept.
            num_kept = first + (_KEPT_COUNTED_UNITS - 1) * numbers_in_unit
            return window_start + _length_of(numbers[:num_kept])
    return None


def _length_of(numbers: list[_Numbered]) -> int:
    """Counts the characters of these numbers and of the text before each."""
    return sum(len(before) + len(digits) for before, digits in numbers)


def _start_of_counting(numbers: list[_Numbered], numbers_in_unit: int) -> int:
    """Returns the index from which all numbers go in even steps, or `len(numbers)` if the last do not."""

    def step_at(index: int) -> int | None:
        """Returns the change since one unit earlier, or None if the text before the number differs."""
        before, digits = numbers[index]
        earlier_before, earlier_digits = numbers[index - numbers_in_unit]
        if before != earlier_before:
            return None
        return int(digits) - int(earlier_digits)

    first = len(numbers) - numbers_in_unit
    steps = {index % numbers_in_unit: step_at(index) for index in range(first, len(numbers))}
    if None in steps.values() or not any(steps.values()):
        return len(numbers)
    while first > numbers_in_unit and step_at(first - 1) == steps[(first - 1) % numbers_in_unit]:
        first -= 1
    return first


def find_mutating_loop(text: str, ends_in_table: _EndsInTable) -> int | None:
    """Finds a loop within one block of a DeepSeek-OCR reply, and cuts near its start.

    Such a block begins with <|ref|>. The model's ban on repeated n-grams does not end a loop, but makes it
    change a token now and then. So the loop is recognised by how well it compresses.
    """
    window_start = len(text) - _MUTATION_WINDOW
    if not 0 <= text.rfind("<|ref|>") < window_start or ends_in_table(_MUTATION_WINDOW):
        return None
    window = text[window_start:]
    if sum(map(len, _LEADER.findall(window))) > _MAX_LEADER_SHARE * len(window):
        return None
    data = window.encode(errors="replace")
    if len(zlib.compress(data)) >= _MIN_COMPRESSED_SHARE * len(data):
        return None
    return window_start + _KEPT_BEFORE_MUTATIONS


def find_varying_loop(text: str, ends_in_table: _EndsInTable) -> int | None:
    """Finds a long stretch of prose that is made of a few phrases, and cuts after its first sentence."""
    window_start = len(text) - _VARIETY_WINDOW
    if window_start < 0:
        return None
    if ends_in_table(_VARIETY_WINDOW) or _count_letters(text[window_start:]) < _MIN_PROSE_LETTERS:
        return None

    # The words of one more window show where the loop began. The last word may be unfinished.
    words = list(_WORD.finditer(text, max(window_start - _VARIETY_WINDOW, 0)))[:-1]
    spellings = [word[0] for word in words]
    trigrams = list(zip(spellings, spellings[1:], spellings[2:], strict=False))
    loop_trigrams = {trigram for index, trigram in enumerate(trigrams) if words[index].start() > window_start}
    if not 0 < len(loop_trigrams) < _MIN_DISTINCT_TRIGRAMS:
        return None
    if len(trigrams) < _MIN_USES_PER_TRIGRAM * len(loop_trigrams):
        return None

    first = len(trigrams)
    while first > 0 and trigrams[first - 1] in loop_trigrams:
        first -= 1
    loop_start = words[first].start()
    boundary = _BOUNDARY.search(text, loop_start, loop_start + _MAX_SENTENCE_CHARACTERS)
    if boundary:
        return boundary.end()
    return words[first + 2].end()  # Only the first trigram stays.
