"""Whole documents from real typesetters, parsed with the real model's recorded replies. See whole/."""

import pytest

from fastdeploy_vl import parse
from tests.documents.replaying import replaying
from tests.documents.whole_documents import MODEL, NAMES, WholeDocument


@pytest.mark.parametrize("name", NAMES)
def test_the_markdown_is_what_the_source_says(name, tmp_path):
    document = WholeDocument(name)
    with replaying(document.answer) as server:
        [parsed] = parse(MODEL, document.pdf, tmp_path, server=server.url)

    # A page that the server did not recognize would silently be read without its recorded reply.
    recognized = {document.page_index(request.image) for request in server.requests} - {None}
    assert recognized == set(range(len(document.page_images)))
    assert parsed.errors == []
    assert parsed.markdown.read_text(encoding="utf-8") == document.markdown
