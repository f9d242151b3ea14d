"""`--fields-model`: another model fills in the schema, from the Markdown."""

import json

import pytest

from fastdeploy_vl import InputError
from tests.documents.extracting import schema_of, values_and_flags
from tests.documents.replaying import replaying

PAGE = "Invoice No: 2041\n\nThe goods went by the Borealis.\n\nTotal: 12.50"
SCHEMA = schema_of(total="number", ship="string")


@pytest.fixture
def other():
    with replaying(lambda _request: json.dumps({"total": 99, "ship": "Borealis"})) as server:
        yield server


def test_it_gets_the_markdown_and_its_answers_need_the_same_evidence(extractor, other):
    found = extractor.from_pdf(PAGE, SCHEMA, fields_model="big", fields_server=other.url)
    assert values_and_flags(found) == ({"total": 12.5, "ship": "Borealis"}, ["ship"])
    [request] = other.requests
    assert (request.body["model"], request.image) == ("big", None)
    assert "The goods went by the Borealis." in request.prompt
    assert not any("response_format" in request.body for request in extractor.server.requests)


@pytest.mark.parametrize("page_key", [None, "for pages"])
@pytest.mark.parametrize("fields_key", [None, "for fields"])
def test_each_server_gets_its_own_key_alone(extractor, other, page_key, fields_key):
    options = {"api_key": page_key, "fields_api_key": fields_key}
    extractor.from_scan(PAGE, SCHEMA, fields_model="big", fields_server=other.url, **options)
    for server, key in ((extractor.server, page_key), (other, fields_key)):
        assert {request.authorization for request in server.requests} == {key and f"Bearer {key}"}
    stored = b"".join(path.read_bytes() for path in extractor.output.rglob("*") if path.is_file())
    assert b"for fields" not in stored


def test_another_fields_model_extracts_again_and_reads_no_page(extractor, other):
    def request_count(model):
        other.requests.clear()
        extractor.from_scan(PAGE, SCHEMA, fields_model=model, fields_server=other.url)
        return len(other.requests)

    assert [request_count(model) for model in ("big", "big", "bigger")] == [1, 0, 1]
    assert len(extractor.server.requests) == 1


@pytest.mark.parametrize("reply", [400, "Sorry, I cannot help."])
def test_its_failure_keeps_the_pages(extractor, other, reply):
    other.answer = lambda _request: reply
    found = extractor.from_pdf(PAGE, SCHEMA, fields_model="big", fields_server=other.url)
    assert found["errors"][0].startswith("fields: ")
    assert "Borealis" in extractor.document.markdown.read_text()


@pytest.mark.parametrize(
    ("schema", "options", "message"),
    [
        (SCHEMA, {"fields_server": "http://127.0.0.1"}, "needs fields_model"),
        (None, {"fields_model": "big"}, "needs a schema"),
        (SCHEMA, {"fields_model": 7}, "must be text"),
    ],
)
def test_wrong_options_are_refused(extractor, schema, options, message):
    with pytest.raises(InputError, match=message):
        extractor.from_pdf(PAGE, schema, **options)
