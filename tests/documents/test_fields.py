"""`parse --schema`, with a server that gives the answers of a careless model."""

import csv
import json

import pytest

from fastdeploy_vl import InputError, parse
from fastdeploy_vl.documents.fields.values import Text, amounts_in
from tests.documents.replaying import replaying, shaded

INVOICE = """Harbour Supply Ltd
Invoice No. 2041
Delivery date: 2026-03-01
Date: 14 March 2026
Bill to: Mr Tomas Novak
Rope 2 1,086.00
VAT 20% 217.20
Total due EUR 1,303.20"""


def schema_of(**kinds):
    properties = {name: kind if isinstance(kind, dict) else {"type": kind} for name, kind in kinds.items()}
    return {"type": "object", "properties": properties, "required": list(kinds)}


@pytest.fixture
def extract(tmp_path):
    """The model fills in the JSON with `filled`, and answers a question about a field from `said`."""

    def run(schema, filled, said=None, texts=(INVOICE,), name="a", **options):
        def answer(request):
            if "response_format" in request.body:
                return json.dumps(filled(request.prompt) if callable(filled) else filled)
            if request.prompt.startswith("What is the "):
                return (said or {}).get(request.prompt[12:].partition("?")[0].removesuffix(" amount"), "{")
            return texts[request.image.width - 100]

        first, *rest = (shaded((100 + number, 50 + ord(name[0]))) for number in range(len(texts)))
        first.save(source := tmp_path / f"{name}.tiff", save_all=True, append_images=rest)
        server.answer = answer
        [document] = parse(
            "it", source, tmp_path / "out", server=server.url, schema=schema, check=False, **options
        )
        return json.loads(document.json.read_text()) | {"errors": document.errors}

    with replaying() as server:
        run.server = server
        yield run


@pytest.mark.parametrize(
    ("name", "kind", "filled", "said", "value", "flagged"),
    [
        ("invoice_number", "string", "2041", None, "2041", False),
        ("total", "number", 2, "EUR 1,303.20.", 1303.2, False),
        ("total", "number", 1086, "1,086.00", 1303.2, True),
        ("tax", "number", 20, "20%", 217.2, False),
        ("tax_rate", "number", 20, "20%", 20, False),
        ("customer", "string", "Harbour Supply Ltd", "Harbour Supply Ltd.", "Mr Tomas Novak", True),
        ("vendor", "string", "Harbor Supply Ltd", None, "Harbour Supply Ltd", False),
        ("date", "string", "2026-03-01", "2026-03-01", "14 March 2026", True),
        ("date", {"type": "string", "format": "date"}, "2026-03-14", None, "2026-03-14", False),
        ("po_number", ["string", "null"], "2041", "2041.", None, False),
        ("discount", ["number", "null"], 5, "10%", None, False),
        ("dueDate", ["string", "null"], "2026-03-01", "14 March 2026", None, False),
        ("email", ["string", "null"], "Harbour Supply Ltd", "Harbour Supply Ltd", None, False),
        ("ship", ["string", "null"], None, "None.", None, False),
        ("ship", "string", "Aurora", "Aurora.", "Aurora", True),
        ("total", "number", 303.2, None, 303.2, True),
        ("po_number", ["string", "null"], "PO-7", None, "PO-7", True),
        ("po_number", "string", "2041", "2041", "2041", True),
        ("currency", {"enum": ["EUR", "USD"]}, "USD", None, "USD", True),
    ],
)
def test_a_value_is_what_the_text_bears_out_or_is_flagged(extract, name, kind, filled, said, value, flagged):
    words = name.replace("_", " ").replace("D", " d")
    found = extract(schema_of(**{name: kind}), {name: filled}, {words: said} if said else None)
    assert (found["fields"], list(found["field_flags"]), found["errors"]) == (
        {name: value},
        [name] * flagged,
        [],
    )


MAYBE_TEXT, MAYBE_NUMBER = ["string", "null"], ["number", "null"]
ABOVE = "Invoice #\tPO number\tTerms\tPay by\nA-38\tP-77\tNet 14\t2026-08-25"


@pytest.mark.parametrize(
    ("lines", "name", "kind", "answer", "value", "flagged"),
    [
        (ABOVE, "po_number", "string", "A-38", "P-77", False),
        (ABOVE, "due_date", MAYBE_TEXT, "2026-03-14", "2026-08-25", False),
        ("Item\tTax\tTotal\nRope\t2.00\t12.00\nTotal: 30.00", "total", "number", 30, 30, False),
        ("Customer\nKestrel Air 24 High Street York", "vendor", "string", "Kestrel Air", "Acme Ltd", True),
        (
            "Sold to\tPO: 7\nKestrel Air 24 High Street",
            "customer",
            "string",
            "Kestrel Air",
            "Kestrel Air",
            False,
        ),
        ("Bill to: Century 21 Realty", "customer", "string", "Century 21 Realty", "Century 21 Realty", False),
        ("Shipped with Kestrel Air", "vendor", "string", "Kestrel Air", "Kestrel Air", True),
        ("Bill to: Kestrel Air 24 High Street York", "customer", "string", "York", "Kestrel Air", True),
        ("Customer Kestrel Air", "customer", "string", "Customer", "Customer", True),
        ("Total: (120.00)", "total", "number", -120, -120, False),
        ("Total 3 150.00", "total", "number", 150, 3150, True),
        ("Total: 120.00\nBalance due: 0.00", "total", "number", 120, 120, False),
        ("Total: 120.00\nAmount due: 70.00", "amount_due", "number", 120, 70, False),
        ("Total: 100.00\nGrand total: 300.00", "total", "number", 100, 100, True),
        ("Total: 120.00\nPaid in full", "amount_due", MAYBE_NUMBER, None, 120, True),
        ("VAT Reg. 123 456 789", "tax", MAYBE_NUMBER, None, None, False),
        ("VAT: GB123456789", "tax", MAYBE_NUMBER, None, None, True),
        ("VAT: 24.00", "tax_rate", MAYBE_NUMBER, None, None, True),
        ("Due: 120.00", "due_date", MAYBE_TEXT, None, None, True),
        (
            "Bill to: Smith Tax Advisers",
            "customer",
            "string",
            "Smith Tax Advisers",
            "Smith Tax Advisers",
            False,
        ),
        ("Bill to: Remit to:\nJane Roe", "customer", "string", "Jane Roe", "Jane Roe", False),
        ("From: 1 Feb 2026", "vendor", "string", "Acme Ltd", "Acme Ltd", False),
        ("Gesamtbetrag: 119,00", "total", MAYBE_NUMBER, 119, 119, True),
        ("Email: jane@roe.test", "customer_email", MAYBE_TEXT, "jane@roe.test", "jane@roe.test", False),
        ("Stay of 3 nights", "nights", MAYBE_NUMBER, 3, 3, False),
        (
            "Net: 100.00\nTotal: 120.00",
            "total",
            {"anyOf": [{"type": "number"}, {"type": "string"}]},
            100,
            120,
            False,
        ),
    ],
)
def test_labels_overrule_the_model_only_with_cause_or_a_flag(
    extract, lines, name, kind, answer, value, flagged
):
    text, said = (
        f"Acme Ltd\nInvoice No: 2041\nDate: 2026-03-14\n{lines}",
        {name.replace("_", " "): str(answer)},
    )
    found = extract(schema_of(**{name: kind}), {name: answer}, said, [text])
    assert (found["fields"], list(found["field_flags"])) == ({name: value}, [name] * flagged)


@pytest.mark.parametrize("runaway", [False, True])
def test_absence_is_flagged_if_a_scans_reading_is_in_doubt(extract, runaway):
    text = INVOICE + "\nand so on" * 300 * runaway
    found = extract(schema_of(po_number=MAYBE_TEXT), {"po_number": None}, texts=[text])
    assert (found["fields"], list(found["field_flags"])) == ({"po_number": None}, ["po_number"] * runaway)


def test_a_required_text_without_any_answer_costs_no_other_field(extract):
    found = extract(schema_of(ship="string", total="number"), {"total": 1303.2})
    assert (found["fields"], list(found["field_flags"])) == ({"ship": "", "total": 1303.2}, ["ship"])


def test_no_item_is_lost_and_no_optional_object_is_invented(extract):
    item = schema_of(name="string", price=MAYBE_NUMBER)
    item["properties"]["unit"] = {"type": "string"}
    schema = schema_of(items={"type": "array", "items": item})
    schema["properties"]["depot"] = schema_of(street="string")
    rope = {"name": "Rope", "price": None}
    found = extract(schema, {"items": [rope | {"unit": None}, {"price": 2}], "depot": None})
    assert (found["fields"], list(found["field_flags"])) == ({"items": [rope]}, ["items"])


def test_a_row_tells_of_a_failure_and_follows_its_file(extract, tmp_path):
    def rows():
        with (tmp_path / "out/fields.csv").open(newline="") as file:
            return [(row["total"], row["flags"][:6]) for row in csv.DictReader(file)]

    schema = schema_of(total="number")
    extract(schema, {"total": 5}, texts=["Total: 5"])
    moved = (tmp_path / "a.tiff").rename(tmp_path / "b.tiff")
    parse("it", moved, tmp_path / "out", server=extract.server.url, schema=schema, check=False)
    assert rows() == [("5", "")]
    assert "fields" not in extract(schema, {"total": "?"}, texts=["Rope", "Sail"], name="b")
    assert rows()[-1] == ("", "failed")


def test_a_record_of_some_pages_says_so(extract):
    found = extract(schema_of(total="number"), {"total": 5}, texts=["Total: 5", "Total: 9"], pages="1")
    assert found["field_flags"] == {"*": "only 1 of 2 pages were read"}


def test_labels_are_found_in_sentences(extract):
    text = "The text on this page is an invoice from Acme Ltd, in Leeds. "
    text += "The customer is Mr. Novak, and the total is $1,200.50."
    found = extract(
        schema_of(vendor="string", customer="string", total="number"),
        {"vendor": "Mr. Novak", "customer": "Acme Ltd", "total": 1},
        {"total": "1,200.50"},
        [text],
    )
    assert found["fields"]["total"] == 1200.5
    assert [found["fields"][name] for name in ("vendor", "customer")] == ["Acme Ltd", "Mr. Novak"]


def test_fields_are_exactly_the_schemas_object(extract):
    item = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "unit": {"type": "string"}},
        "required": ["name"],
    }
    schema = schema_of(
        seller={"$ref": "#/$defs/party"}, items={"type": "array", "items": {"$ref": "#/$defs/item"}}
    )
    schema |= {"$defs": {"party": schema_of(name="string"), "item": item}}
    schema["properties"]["note"] = {"type": "string"}
    filled = {
        "seller": {"name": "Harbour Supply Ltd"},
        "items": [{"name": "Rope", "unit": None}, {"name": "Sail"}],
        "note": None,
        "more": 1,
    }
    found = extract(schema, filled)
    assert found["fields"] == {
        "seller": {"name": "Harbour Supply Ltd"},
        "items": [{"name": "Rope"}, {"name": "Sail"}],
    }
    assert list(found["field_flags"]) == ["items.1.name"]


def test_pages_beyond_the_context_make_one_record(extract):
    terms = "".join(f"Clause {number**3} applies here.\n" for number in range(70))
    texts = [
        "Invoice 7\nItem A1\n" + terms,
        terms + "Item B2\nTotal: 12.50",
    ]

    def filled(prompt):
        return {
            "total": 12.5 if "Total" in prompt else 7,
            "items": [item for item in ("A1", "B2") if item in prompt],
        }

    found = extract(
        schema_of(total="number", items={"type": "array", "items": {"type": "string"}}), filled, texts=texts
    )
    assert (found["fields"], found["field_flags"]) == ({"total": 12.5, "items": ["A1", "B2"]}, {})
    assert sum("response_format" in request.body for request in extract.server.requests) > 1


def test_the_table_keeps_earlier_rows_and_a_users_edits(extract, tmp_path):
    def rows(name="fields.csv"):
        with (tmp_path / "out" / name).open(encoding="utf-8-sig", newline="") as file:
            return [row[1:] for row in csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)]

    schema = schema_of(total="number", source="string")
    first = extract(schema, {"total": 1303.2, "source": "=Rope"})
    extract.server.requests.clear()
    assert extract(schema, {})["fields"] == extract(None, {})["fields"] == first["fields"]
    assert not extract.server.requests
    extract(schema_of(total="number"), {"total": 5}, texts=["Total: 5"], name="b")
    assert rows() == (expected := [["total", "source", "flags"], [1303.2, "'=Rope", ""], [5, "", ""]])
    (tmp_path / "out/fields.csv").write_text("mine")
    extract(schema_of(total="number"), {"total": 6}, texts=["Total: 6"], name="c")
    assert ((tmp_path / "out/fields.csv").read_text(), rows("fields-2.csv")) == (
        "mine",
        [*expected, [6, "", ""]],
    )


def test_a_failure_keeps_the_pages_and_gives_no_record(extract):
    found = extract(schema_of(weight="number"), {"weight": "heavy"})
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
def test_a_bad_schema_is_refused_before_anything_is_read(extract, schema, message):
    with pytest.raises(InputError, match=message):
        extract(schema, {})
    assert not extract.server.requests


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("$1,234.50", 1234.5),
        ("1.234,50 €", 1234.5),
        ("1 234,5", 1234.5),
        ("1'234", 1234),
        ("1,234", 1234),
        ("0,125", 0.125),
        ("-$7", -7),
        ("\u2013120.00", -120),
        ("120.00-", -120),
        ("120.00 CR", -120),
        ("(120.00)", -120),
        ("1.234 EUR", 1234),
        ("$4.2 million", 4_200_000),
        ("1.234.567", 1234567),
    ],
)
def test_amounts(text, amount):
    assert amounts_in(text) == [amount]
    assert amount in Text(f"Sum {text}.")
    assert 234 not in Text(f"Sum {text.replace(' ', '')}.")
