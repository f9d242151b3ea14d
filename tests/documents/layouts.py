"""Builds pages whose elements have places and type, and exports them as a whole document."""

from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin

from fastdeploy_vl.core.elements import Element, Typeset
from fastdeploy_vl.documents.export.blocks import blocks_of, document_blocks, markdown_of
from fastdeploy_vl.documents.export.chunks import chunks_of
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.structure.document import Survey

SIZE = (1000, 1400)
RENDERER = MarkdownIt("commonmark").enable(["table", "strikethrough"]).use(dollarmath_plugin)


def line(text, top=600, left=100, right=900, *, category="Text", height=20, size=None, **typeset):
    """Builds an element. With a `size` in points, it is one that was written from a PDF's words."""
    box = (left, top, right, top + height)
    return Element(category, text, box, typeset=Typeset(size, **typeset) if size else None)


def numbered(*contents):
    return [PageResult(number, SIZE, elements) for number, elements in enumerate(contents, 1)]


def markdown(*contents):
    blocks = document_blocks(numbered(*contents), margins=False)
    return "".join(markdown_of(blocks)).strip()


def rendered(*contents):
    return RENDERER.render(markdown(*contents)).strip()


def chunks(*contents):
    pages = numbered(*contents)
    return list(chunks_of(blocks_of(Survey(pages).structured(pages), margins=False), "a.pdf"))
