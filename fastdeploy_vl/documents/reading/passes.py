"""Everything that is done to a page's first reading, in order. Each pass takes a draft and returns one."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fastdeploy_vl.documents.reading.checks import checking, mending, rereading
from fastdeploy_vl.documents.reading.checks.draft import Draft

Pass: TypeAlias = Callable[[Draft], Draft]

# These change the text, so they apply only to a reply that is meant as the page's words.
REPAIRS: Sequence[Pass] = (
    checking.drop_invented_text,
    rereading.read_uncovered_ink,
    checking.add_missed_pictures,
    mending.mend_by_printed_words,
)
# These only add doubts, and apply to every reply.
FLAGS: Sequence[Pass] = (
    checking.flag_unsure_text,
    checking.flag_descriptions,
)


def run_passes(draft: Draft) -> Draft:
    passes = [*REPAIRS, *FLAGS] if checking.is_transcription(draft) else FLAGS
    for apply in passes:
        draft = apply(draft)
    return draft
