"""Cuts a whole page's transcription into elements, so that it is merged as a layout is."""

from collections.abc import Iterator
from dataclasses import replace

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from fastdeploy_vl.core.elements import CODE, FORMULA, LIST_ITEM, SECTION_HEADER, TABLE, TEXT, Element
from fastdeploy_vl.core.tables import as_html
from fastdeploy_vl.documents.export.splitting import split_element
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.letters import element_letters
from fastdeploy_vl.documents.reading.merging.matching import match
from fastdeploy_vl.documents.records import Check

# A reply to a user's prompt is a transcription if the PDF has this many of its letters, and this share.
_MIN_FOUND_LETTERS = 30
_MIN_FOUND_SHARE = 0.8
_MAX_OWN_SHARE = 0.35  # A reply with a larger share of letters that are not on the page is a paraphrase.

_PARSER = MarkdownIt("commonmark").disable(["html_block", "code", "reference", "lheading"])
_CATEGORIES = {"heading": SECTION_HEADER, "fence": CODE}
_CONTAINERS = ("root", "bullet_list", "ordered_list", "list_item", "blockquote")


def is_near_transcription(draft: Draft) -> bool:
    """Tells whether a reply to a user's prompt is mostly the PDF's words."""
    read = sum(len(element_letters(element)) for element in draft.elements)
    unmatched = sum(map(len, match(draft.elements, draft.lines).unmatched))
    return read - unmatched >= max(_MIN_FOUND_LETTERS, _MIN_FOUND_SHARE * read)


def split_transcription(draft: Draft) -> Draft:
    if draft.lines and not draft.recipe.has_layout:
        draft.elements = [block for element in draft.elements for block in _with_doubt_at_end(element)]
    return draft


def drop_paraphrase(draft: Draft) -> Draft:
    """Drops a reply that retells the page in its own words, since its order is not the page's either."""
    if not draft.lines or draft.recipe.has_layout:
        return draft
    matches = match(draft.elements, draft.lines)
    read = sum(len(element_letters(element)) for element in draft.elements)
    unmatched = sum(map(len, matches.unmatched))
    unsound = sum(len(word.text) for word in draft.page.words if not word.sound)
    may_be_read = unsound + draft.ink.max_letters_in(draft.page.box)
    if matches.readers and unmatched - may_be_read > _MAX_OWN_SHARE * read:
        draft.checks += [Check("dropped", None, element.text, "") for element in draft.elements]
        draft.elements = []
    return draft


def _with_doubt_at_end(transcription: Element) -> list[Element]:
    """Gives the blocks of a reply. If it broke off, that concerns only the last one."""
    blocks = list(blocks_of(transcription))
    if blocks:
        blocks[-1] = replace(blocks[-1], doubt=transcription.doubt)
    return blocks


def blocks_of(transcription: Element) -> Iterator[Element]:
    """Yields the blocks of the Markdown. They have no box, since each could be anywhere."""
    blank = replace(transcription, box=None, doubt="")
    for segment in split_element(transcription.category, transcription.text):
        if segment.rows:
            yield replace(blank, category=TABLE, text=as_html(segment.rows))
            continue
        lines = segment.text.splitlines()
        for block in _leaves(SyntaxTreeNode(_PARSER.parse("\n".join(lines)))):
            start, end = block.map or (0, 0)
            text = "\n".join(lines[start:end]).strip()
            yield replace(blank, category=_category_of(block, text), text=text)


def _leaves(node: SyntaxTreeNode) -> Iterator[SyntaxTreeNode]:
    if node.type in _CONTAINERS:
        for child in node.children:
            yield from _leaves(child)
    else:
        yield node


def _category_of(block: SyntaxTreeNode, text: str) -> str:
    if text.startswith(("$$", "\\[")) and text.endswith(("$$", "\\]")):
        return FORMULA
    if block.parent and block.parent.type == "list_item":
        return LIST_ITEM
    return _CATEGORIES.get(block.type, TEXT)
