"""A list's items come from a table's columns, and are checked against the sums."""

import pytest

from tests.documents.extracting import DATE, MAYBE_NUMBER, MAYBE_TEXT, list_of, schema_of, values_and_flags

ITEMS = schema_of(
    items=list_of(description="string", quantity="number", unit_price="number", amount="number")
)
FIRST_PAGE = """
    Invoice No: 2041

    Pos   Description                 Qty    Unit price    VAT     Amount
    1     Rope, 12 mm                 2      43.00         20%     86.00
    2     Anchor with a chain of      1      1,200.00      20%     1,200.00
          thirty links

                                             Carried forward       1,286.00
"""
SECOND_PAGE = """
    Pos   Description                 Qty    Unit price    VAT     Amount
                                             Brought forward       1,286.00
    3     Mooring                     1.5    20.00         20%     30.00

                                             Subtotal              {subtotal}
"""


def rows_of(found, name="items"):
    return [list(item.values()) for item in found["fields"][name]]


def test_items_go_on_across_lines_and_pages(extractor):
    found = extractor.from_pdf([FIRST_PAGE, SECOND_PAGE.format(subtotal="1,316.00")], ITEMS)
    assert rows_of(found) == [
        ["Rope, 12 mm", 2, 43, 86],
        ["Anchor with a chain of thirty links", 1, 1200, 1200],
        ["Mooring", 1.5, 20, 30],
    ]
    assert not found["field_flags"]
    last_amount = found["field_evidence"]["items.2.amount"]
    assert (last_amount["page"], last_amount["evidence"]) == (2, ["column", "sum"])
    assert not any("response_format" in request.body for request in extractor.server.requests)


def test_items_that_miss_the_sum_are_flagged(extractor):
    found = extractor.from_pdf([FIRST_PAGE, SECOND_PAGE.format(subtotal="1,416.00")], ITEMS)
    assert len(found["fields"]["items"]) == 3
    assert "add up to 1316.00" in found["field_flags"]["items"]


@pytest.mark.parametrize(
    ("header", "subtotal"),
    [
        (["Bezeichnung", "Menge", "Einzelpreis", "Gesamt"], "Zwischensumme"),
        (["Désignation", "Qté", "Prix unitaire", "Total HT"], "Total HT"),
        (["品名", "数量", "単価", "金額"], "小計"),
    ],
)
def test_columns_in_other_languages(extractor, header, subtotal):
    rows = [
        header,
        ["Tau", "2", "43,00", "86,00"],
        ["Anker", "3", "5,00", "15,00"],
        ["", "", subtotal, "101,00"],
    ]
    page = "\n".join("".join(cell.ljust(18) for cell in row) for row in rows)
    found = extractor.from_pdf(page, ITEMS)
    assert (rows_of(found), found["field_flags"]) == ([["Tau", 2, 43, 86], ["Anker", 3, 5, 15]], {})


def test_the_description_is_the_column_of_words_and_a_single_things_price_is_its_amount(extractor):
    page = """
        Item     Description of work      Qty (days)     Price
        1        Dredging                 1              900.00
        2        Survey                   1              100.00

                                          Total:         1,000.00
    """
    found = extractor.from_pdf(page, ITEMS)
    assert (rows_of(found), found["field_flags"]) == (
        [["Dredging", 1, 900, 900], ["Survey", 1, 100, 100]],
        {},
    )


def test_a_heading_ends_the_items(extractor):
    page = """
        Pos   Description        Qty    Unit price    Amount
        1     Rope               2      43.00         86.00

        Charges and discounts:
              Loyalty                   86.00         -6.00
    """
    assert rows_of(extractor.from_pdf(page, ITEMS)) == [["Rope", 2, 43, 86]]


def test_a_statements_two_columns_give_signed_amounts_that_meet_its_balances(extractor):
    page = """
        Opening balance: 500.00

        Date          Description        Paid out     Paid in     Balance
        2031-03-02    Harbour dues       120.00                   380.00
        2031-03-09    Salary                          900.00      1,280.00

        Closing balance: 1,280.00
    """
    schema = schema_of(transactions=list_of(date=DATE, description="string", amount="number"))
    found = extractor.from_pdf(page, schema)
    assert rows_of(found, "transactions") == [
        ["2031-03-02", "Harbour dues", -120],
        ["2031-03-09", "Salary", 900],
    ]
    assert not found["field_flags"]


def test_a_statements_rows_take_their_year_from_its_period_and_a_blank_date_from_above(extractor):
    page = """
        Period: 15 December 2030 to 14 January 2031

        Date       Description        Amount       Balance
        18 Dec     Harbour dues       -120.00      380.00
                   Fuel               -30.00       350.00
        3 Jan      Salary             900.00       1,250.00
    """
    found = extractor.from_pdf(page, schema_of(transactions=list_of(date=DATE, amount="number")))
    assert rows_of(found, "transactions") == [["2030-12-18", -120], ["2030-12-18", -30], ["2031-01-03", 900]]


def test_another_list_is_not_filled_from_the_items(extractor):
    schema = schema_of(discounts=list_of(description="string", amount="number"))
    found = extractor.from_pdf(
        [FIRST_PAGE, SECOND_PAGE.format(subtotal="1,316.00")], schema, {"discounts": []}
    )
    assert values_and_flags(found) == ({"discounts": []}, ["discounts"])


def test_the_fields_names_are_the_labels_of_any_table_and_a_bound_is_flagged(extractor):
    page = """
        Test             Result      Unit
        Glucose          5.4         mmol/L
        Troponin         <0.01       ng/mL
    """
    found = extractor.from_pdf(page, schema_of(tests=list_of(test="string", result="number", unit="string")))
    assert rows_of(found, "tests")[0] == ["Glucose", 5.4, "mmol/L"]
    assert list(found["field_flags"]) == ["tests.1.result"]


def test_a_field_without_a_labelled_column_is_not_silently_empty(extractor):
    page = """
        Test             Finding     Unit
        Glucose          5.4         mmol/L
        Sodium           140         mmol/L
    """
    schema = schema_of(tests=list_of(test="string", level=MAYBE_NUMBER, unit="string"))
    found = extractor.from_pdf(page, schema)
    assert rows_of(found, "tests") == [["Glucose", 5.4, "mmol/L"], ["Sodium", 140, "mmol/L"]]
    assert "Finding" in found["field_flags"]["tests"]


def test_without_a_table_the_models_items_are_kept_and_flagged(extractor):
    schema = schema_of(items=list_of(name="string", price=MAYBE_NUMBER, unit=MAYBE_TEXT))
    items = [{"name": "rope", "price": 12, "unit": None}, {"name": "Sail", "price": None, "unit": None}]
    found = extractor.from_pdf("We sold some rope for 12 euros.", schema, {"items": items})
    assert values_and_flags(found) == ({"items": items}, ["items.1.name", "items"])


def test_the_sum_confirms_the_models_items(extractor):
    items = [{"name": "rope", "amount": 12}, {"name": "sail", "amount": 30}]
    page = "We sold rope for 12.00 and a sail for 30.00 today.\n\nTotal: 42.00"
    found = extractor.from_pdf(
        page, schema_of(items=list_of(name="string", amount="number")), {"items": items}
    )
    assert values_and_flags(found) == ({"items": items}, [])


def test_an_amount_may_stand_a_line_below_its_price(extractor):
    page = """
        Pos   Description        Qty    Unit price    Amount
        1     Rope               2      43.00
                                                      86.00

        2     Hook               5      2.50
                                                      12.50
    """
    assert rows_of(extractor.from_pdf(page, ITEMS)) == [["Rope", 2, 43, 86], ["Hook", 5, 2.5, 12.5]]


def test_a_remark_after_a_gap_does_not_end_the_items(extractor):
    page = """
        Pos   Description        Qty    Unit price    Amount
        1     Rope               2      43.00         86.00




              Cut to length


        2     Hook               5      2.50          12.50
    """
    found = extractor.from_pdf(page, ITEMS)
    assert rows_of(found) == [["Rope Cut to length", 2, 43, 86], ["Hook", 5, 2.5, 12.5]]


def test_items_go_on_above_the_next_pages_other_table(extractor):
    first_page = """
        Pos   Description        Qty    Unit price    Amount
        1     Rope               2      43.00         86.00
    """
    second_page = """
        2     Hook               5      2.50          12.50

        Description              Date          Amount
        Second instalment        2031-05-03    40.00
    """
    found = extractor.from_pdf([first_page, second_page], ITEMS)
    assert rows_of(found) == [["Rope", 2, 43, 86], ["Hook", 5, 2.5, 12.5]]


def test_a_header_may_have_four_lines(extractor):
    page = """
              Item                                    Amount
        Pos   no.     Description   Qty   Unit price  (EUR)
              (own                                    without
              code)                                   VAT
        1     R12     Rope          2     43.00       86.00
    """
    found = extractor.from_pdf(page, ITEMS)
    assert rows_of(found) == [["Rope", 2, 43, 86]]
    assert found["field_evidence"]["items.0.amount"]["label"] == "Amount (EUR) without VAT"
