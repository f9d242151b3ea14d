"""Handles replies of /v1/documents in which some pages failed. Other routes' replies have no pages."""

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.server.document_json import text_reply
from fastdeploy_vl.server.replies import Json


def failed_pages(reply: Json) -> list[Json]:
    return [page for page in reply.get("pages", ()) if "error" in page]


def good_pages(reply: Json) -> dict[int, Json]:
    """Returns the pages that were read, by their numbers."""
    return {page["page"]: page for page in reply.get("pages", ()) if "error" not in page}


def failure_of(reply: Json) -> tuple[str, str] | None:
    """Gives the code and the message of what failed within a document's reply, if anything did."""
    if failed_pages(reply):
        return "pages_failed", describe_failures(reply)
    if "fields_error" in reply:
        return "fields_failed", f"fields: {reply['fields_error']}"
    return None


def describe_failures(reply: Json) -> str:
    """Says how many pages failed, and why the first of them did."""
    failed = failed_pages(reply)
    first = failed[0]
    return f"{len(failed)} of {len(reply['pages'])} pages failed; page {first['page']}: {first['error']}"


def loses_pages(reply: Json, earlier: Json) -> bool:
    """Tells whether a page failed in `reply` that was read in `earlier`."""
    read_earlier = good_pages(earlier)
    return any(page["page"] in read_earlier for page in failed_pages(reply))


def fill_failed_pages(reply: Json, earlier: Json, *, headers_footers: bool) -> Json:
    """Returns `reply` with each failed page taken from `earlier`, if it was read there."""
    best = good_pages(earlier) | good_pages(reply)
    pages = [best.get(page["page"], page) for page in reply["pages"]]
    results = [_result_of(page) for page in pages]
    return reply | {"pages": pages} | text_reply(results, margins=headers_footers, tables="tables" in reply)


def _result_of(page: Json) -> PageResult:
    """Takes from a reply's page what its Markdown is made from."""
    if "error" in page:
        return PageResult(page["page"], error=page["error"])
    elements = [_element_of(element) for element in page["elements"]]
    return PageResult(page["page"], (page["width"], page["height"]), elements)


def _element_of(fields: Json) -> Element:
    box = tuple(fields["box"]) if fields["box"] else None
    return Element(fields["category"], fields["text"], box)
