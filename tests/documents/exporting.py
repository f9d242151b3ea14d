"""A whole document's Markdown, for tests that have its pages."""

from fastdeploy_vl.server.document_json import text_reply


def document_markdown(pages, *, margins):
    return text_reply(pages, margins=margins, tables=False)["markdown"]
