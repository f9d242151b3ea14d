"""Everything that is done to a page's first reading, in order. Each pass takes a draft and returns one."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.merging import fonts, merge, missed, transcripts
from fastdeploy_vl.documents.reading.scans import rereading, suspicion

Pass: TypeAlias = Callable[[Draft], Draft]

PASSES: Sequence[Pass] = (
    # Where a PDF has sound words, they become the text.
    transcripts.split_transcription,
    fonts.distrust_wrong_fonts,
    transcripts.drop_paraphrase,
    missed.read_missed_regions,
    merge.write_from_print,
    # The ink judges whatever else the model has read, and shows what it has not.
    suspicion.drop_text_on_bare_paper,
    suspicion.doubt_thin_text,
    rereading.read_uncovered_ink,
    suspicion.add_missed_pictures,
)


def run_passes(draft: Draft) -> Draft:
    """Runs the passes, unless the reply is to a user's prompt, which may ask for other words."""
    if draft.transcribes:
        for apply in PASSES:
            draft = apply(draft)
    return draft
