"""`parse --schema` gives exactly the schema's object, and a row of fields.csv."""

import csv
from decimal import Decimal

import pytest

from fastdeploy_vl import InputError, parse
from tests.documents.extracting import MAYBE_NUMBER, list_of, schema_of, values_and_flags

PAGE = "Seller: Harbour Supply Ltd\nSource: =Rope\n\n\n\nRope for the ship\nTotal: 1,303.20"


def rows_of(extractor, name="fields.csv", **options):
    with (extractor.output / name).open(encoding="utf-8-sig", newline="") as file:
        return [row[1:] for row in csv.reader(file, **options)]


def test_a_required_text_without_any_answer_costs_no_other_field(extractor):
    found = extractor.from_pdf(PAGE, schema_of(berth="string", total="number"))
    assert values_and_flags(found) == ({"berth": "", "total": 1303.2}, ["berth"])


def test_fields_are_exactly_the_schemas_object(extractor):
    item = schema_of(name="string")
    item["properties"]["unit"] = {"type": "string"}
    items = {"type": "array", "items": {"$ref": "#/$defs/item"}}
    schema = schema_of(seller={"$ref": "#/$defs/party"}, items=items)
    schema["$defs"] = {"party": schema_of(name="string"), "item": item}
    schema["properties"]["note"] = {"type": "string"}
    schema["properties"]["depot"] = schema_of(street="string")
    filled = {
        "seller": {"name": "Harbour Supply Ltd"},
        "items": [{"name": "Rope", "unit": None}, {"name": "Sail"}],
        "note": None,
        "depot": None,
        "more": 1,
    }
    found = extractor.from_pdf(PAGE, schema, filled)
    assert found["fields"] == {
        "seller": {"name": "Harbour Supply Ltd"},
        "items": [{"name": "Rope"}, {"name": "Sail"}],
    }
    assert "items.1.name" in found["field_flags"]
    assert "items.0.name" not in found["field_flags"]


def test_an_item_that_lacks_a_required_value_is_kept_and_flagged(extractor):
    schema = schema_of(items=list_of(name="string", price=MAYBE_NUMBER))
    found = extractor.from_pdf(PAGE, schema, {"items": [{"price": 1303.2}]})
    assert values_and_flags(found) == ({"items": [{"name": "", "price": 1303.2}]}, ["items.0.name", "items"])


def test_a_record_of_some_pages_says_so(extractor):
    found = extractor.from_pdf(["Total: 5", "Total: 9"], schema_of(total="number"), pages="1")
    assert found["field_flags"] == {"*": "only 1 of 2 pages were read"}


def test_pages_beyond_the_context_make_one_record(extractor):
    terms = "".join(f"Clause {number**3} applies here.\n" for number in range(35))
    pages = ["Invoice 7\nItem A1\n" + terms, terms, terms, terms + "Item B2\nTotal: 12.50"]

    def filled(prompt):
        return {
            "total": 12.5 if "Total" in prompt else 7,
            "items": [item for item in ("A1", "B2") if item in prompt],
        }

    schema = schema_of(total="number", items={"type": "array", "items": {"type": "string"}})
    found = extractor.from_pdf(pages, schema, filled)
    assert values_and_flags(found) == ({"total": 12.5, "items": ["A1", "B2"]}, ["items"])
    assert sum("response_format" in request.body for request in extractor.server.requests) > 1


def test_no_digit_is_lost_in_python_the_table_or_a_second_run(extractor):
    page = "Account number: 12345678901234567\nTotal: 987,654,321,098,765.43"
    schema = schema_of(account_number="number", total="number")
    extractor.from_pdf(page, schema)
    extractor.run(extractor.document.source, schema)
    exact = {"account_number": 12345678901234567, "total": Decimal("987654321098765.43")}
    assert extractor.document.fields == exact
    assert rows_of(extractor)[1] == ["12345678901234567", "987654321098765.43", ""]


def test_a_row_tells_of_a_failure_and_follows_its_file(extractor, tmp_path):
    schema = schema_of(total={"type": "number", "minimum": 1})
    extractor.from_pdf("Total: 5", schema)
    moved = (tmp_path / "a.pdf").rename(tmp_path / "b.pdf")
    parse("it", moved, extractor.output, server=extractor.server.url, schema=schema)
    assert rows_of(extractor)[1:] == [["5.0", ""]]

    assert "fields" not in extractor.from_pdf("Rope and sail", schema, {"total": "?"}, name="b")
    total, flags = rows_of(extractor)[-1]
    assert (total, flags[:6]) == ("", "failed")


def test_the_table_keeps_earlier_rows_and_a_users_edits(extractor):
    schema = schema_of(total="number", source="string")
    first = extractor.from_pdf(PAGE, schema, {"total": 1303.2, "source": "=Rope"})
    source = extractor.document.source
    extractor.server.requests.clear()
    for again in (extractor.run(source, schema), extractor.run(source, None)):
        assert (again["fields"], again["field_evidence"]) == (first["fields"], first["field_evidence"])
    assert not extractor.server.requests

    extractor.from_pdf("Total: 5", schema_of(total="number"), name="b")
    expected = [["total", "source", "flags"], [1303.2, "'=Rope", ""], [5, "", ""]]
    assert rows_of(extractor, quoting=csv.QUOTE_NONNUMERIC) == expected

    (extractor.output / "fields.csv").write_text("mine")
    extractor.from_pdf("Total: 6", schema_of(total="number"), name="c")
    assert (extractor.output / "fields.csv").read_text() == "mine"
    assert rows_of(extractor, "fields-2.csv", quoting=csv.QUOTE_NONNUMERIC) == [*expected, [6, "", ""]]


def test_a_failure_keeps_the_pages_and_gives_no_record(extractor):
    found = extractor.from_pdf(PAGE, schema_of(weight={"type": "number", "minimum": 1}), {"weight": "heavy"})
    assert "fields" not in found
    assert found["pages"][0]["elements"]
    assert found["errors"][0].startswith("fields: the model's answers do not fit the schema")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "string"}, "must describe an object"),
        (schema_of(a="text"), "invalid"),
        (schema_of(a={"$ref": "other.json"}), "cannot be enforced|nothing is fetched"),
        ("absent.json", "cannot read"),
    ],
)
def test_a_bad_schema_is_refused_before_anything_is_read(extractor, schema, message):
    with pytest.raises(InputError, match=message):
        extractor.from_scan(PAGE, schema)
    assert not extractor.server.requests
