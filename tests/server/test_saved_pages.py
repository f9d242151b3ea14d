"""/v1/documents with a schema, with tables, and with pages that a client sends back."""

import base64
import json
import random

import pytest

from fastdeploy_vl import FastDeployVLError, parse
from fastdeploy_vl.core.elements import Element, Typeset
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.server import upload as uploads
from fastdeploy_vl.server.saved_pages import FileIdentity, save_page
from tests.documents.replaying import write_pdf
from tests.documents.scripted import script_replies
from tests.server.serving import png, refusal

ROUTE = "/v1/documents"
SCHEMA = {
    "type": "object",
    "properties": {"total": {"type": "number"}, "customer_number": {"type": "integer"}},
}


@pytest.fixture
def invoice(tmp_path):
    texts = [["", "Customer number: 123456789012345678901"], ["", "Total: 41.50"]]
    return write_pdf(tmp_path / "a.pdf", [420, 420], texts=texts)


def post(server, data=None, **fields):
    file = None if data is None else base64.b64encode(data).decode()
    return server.http.post(ROUTE, json={"file": file, "read": "auto", **fields})


def saved_of(reply):
    return [page["saved"] for page in reply.json()["pages"]]


def test_the_fields_are_those_of_parse(server, invoice, tmp_path, monkeypatch):
    script_replies(monkeypatch, "{}", "{}")
    parsed = parse(server.model, invoice, tmp_path / "out", schema=SCHEMA, read="auto")
    reply = post(server, invoice.read_bytes(), schema=SCHEMA, file_name=str(invoice)).json()
    assert parsed[0].fields == {"total": 41.5, "customer_number": 123456789012345678901}
    assert reply["fields"] == {"total": 41.5, "customer_number": "123456789012345678901"}
    assert (reply["field_flags"], reply["field_evidence"]) == (
        parsed[0].field_flags,
        parsed[0].field_evidence,
    )
    assert reply["fields_csv"].encode() == parsed.fields_csv.read_bytes()


def test_fields_from_some_pages_are_flagged(server, invoice, monkeypatch):
    script_replies(monkeypatch, "{}", "none")
    reply = post(server, invoice.read_bytes(), schema=SCHEMA, pages="2").json()
    assert (reply["fields"]["total"], reply["field_flags"]["*"]) == (41.5, "only 1 of 2 pages were read")


def test_failed_fields_lose_no_page(server, invoice, monkeypatch):
    def fail(*_):
        raise FastDeployVLError("no luck")

    monkeypatch.setattr(uploads, "extract", fail)
    reply = post(server, invoice.read_bytes(), schema=SCHEMA).json()
    assert (reply["fields_error"], len(reply["pages"])) == ("no luck", 2)


def test_saved_pages_give_the_same_document_and_are_not_read_again(server, invoice, monkeypatch):
    data = invoice.read_bytes()
    whole = post(server, data, save_pages=True, tables=True)
    saved = saved_of(whole)
    numbers, read_page = [], uploads.read_page

    def noted(page, **options):
        numbers.append(page.number)
        return read_page(page, **options)

    monkeypatch.setattr(uploads, "read_page", noted)
    assert post(server, data, saved_pages=saved[1:], save_pages=True, tables=True).json() == whole.json()
    assert post(server, saved_pages=saved[::-1], save_pages=True, tables=True).json() == whole.json()
    assert post(server, saved_pages=saved, pages="2").json()["markdown"] == "Total: 41.50\n"
    assert numbers == [1]


def test_refusals_name_their_field(server, invoice):
    saved = saved_of(post(server, invoice.read_bytes(), save_pages=True))
    for data, fields, name, message in [
        (None, {}, "file", "file is required"),
        (None, {"saved_pages": saved, "schema": SCHEMA}, "file", "file is required"),
        (png(), {"saved_pages": saved}, "saved_pages", "another file"),
        (None, {"saved_pages": ["e30="]}, "saved_pages", "not the `saved`"),
        (png(), {"schema": {}}, "schema", '"properties"'),
        (png(), {"schema": {"$ref": "other.json"}}, "schema", "nothing is fetched"),
    ]:
        error = refusal(post(server, data, **fields))
        assert error["param"] == name
        assert message in error["message"]


def test_no_change_to_a_saved_page_fails_the_server(server):
    table = "<table><tr><td>Gauge</td><td>High</td></tr></table>"
    elements = [
        Element("Page-header", "The Review", (5, 1, 90, 6), typeset=Typeset(8)),
        Element("Section-header", "Tides", (5, 10, 90, 20), typeset=Typeset(14, outline_depth=0)),
        Element("Table", table, (5, 30, 90, 50), 0.9, typeset=Typeset(10, column_edges=(40,))),
        Element(
            "List-item", "- longterm and", (5, 60, 90, 70), typeset=Typeset(10, broken_words=("long-term",))
        ),
    ]
    saved, following = (save_page(PageResult(n, (100, 100), elements), FileIdentity("0", 2)) for n in (1, 2))
    chance = random.Random(0)
    odd_values = [
        0,
        -1,
        10**30,
        1e308,
        float("nan"),
        float("inf"),
        None,
        "",
        "\ud800",
        "Table",
        [],
        [0, 0, 0, 0],
    ]
    for _ in range(300):
        stored = json.loads(base64.b64decode(saved))
        holder, key = chance.choice(list(places_in(stored)))
        holder[key] = chance.choice(odd_values)
        changed = base64.b64encode(json.dumps(stored).encode()).decode()
        assert post(server, saved_pages=[changed, following], tables=True).status_code in (200, 400), (
            key,
            holder[key],
        )


def places_in(value):
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list):
        members = enumerate(value)
    else:
        return
    for key, member in members:
        yield value, key
        yield from places_in(member)
