"""Records what merging changed in an element, for the `checks` of a page's JSON."""

from collections.abc import Sequence

from rapidfuzz.distance import Indel

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.reading.letters import element_stretches, letters_of, shown_text
from fastdeploy_vl.documents.records import Check


def corrections_between(read: Element, written: Sequence[Element]) -> list[Check]:
    """Lists the words whose letters or digits changed. A change of spacing or style is not worth a record."""
    if not read.text:
        return [Check("text layer", each.box, "", each.text) for each in written if each.text]

    before = _words_of([read])
    after = _words_of(written)
    checks = []
    before_at = after_at = 0
    for block in Indel.opcodes(before, after).as_matching_blocks():
        old = " ".join(before[before_at : block.a])
        new = " ".join(after[after_at : block.b])
        if _gist(old) != _gist(new):
            checks.append(Check("correction", written[0].box, old, new))
        before_at = block.a + block.size
        after_at = block.b + block.size
    return checks


def _words_of(elements: Sequence[Element]) -> list[str]:
    return [word for element in elements for word in shown_text(element_stretches(element)).split()]


def _gist(text: str) -> tuple[str, int]:
    """Gives a text's letters and digits, and its count of minus signs."""
    minus_signs = sum(word[0] in "-\u2212" and word[1:2].isdigit() for word in text.split())
    return letters_of(text), minus_signs
