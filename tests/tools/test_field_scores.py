"""The scores of extracted fields, on outputs that can be counted on paper."""

import pytest

from tools.accuracy import fields
from tools.accuracy.matching import is_equal, pair_items


def score(folder, truths, outputs):
    for name, truth in truths.items():
        fields.write_json(truth, folder / f"{name}{fields.SUFFIX}")
    for name, (extracted, flagged) in outputs.items():
        document = {"fields": extracted, "field_flags": dict.fromkeys(flagged, "?")}
        fields.write_json(document, folder / f"{name}.json")
    return list(fields.report(folder, folder))


@pytest.mark.parametrize(
    ("got", "true", "expected"),
    [
        (5, 5.0, True),
        (5.01, 5.0, False),
        ("5", 5, False),
        (True, 1, False),
        ("\uff24\uff2512 34", "de1234", True),
        ("Tern Ltd.", "Tern Ltd", False),
        ("", None, False),
        (None, {"any_of": ["a", None]}, True),
        ("b", {"any_of": ["a", None]}, False),
        ({"description": "A-1 Mooring line", "unit": "m"}, {"description": "mooring\nline"}, True),
        ({"description": "Mooring"}, {"description": "Mooring line"}, True),
        ({"description": "Moor"}, {"description": "Mooring line"}, False),
        ({"amount": 2}, {"amount": {"any_of": [1, 2]}}, True),
        ("rope", {"amount": 2}, False),
    ],
)
def test_what_is_equal(got, true, expected):
    assert is_equal(got, true) is expected


def test_each_item_is_used_once_and_where_it_is_needed():
    assert len(pair_items([1], [1, 1])) == 1
    assert pair_items([1, 2], [{"any_of": [1, 2]}, 1]) == {0: 1, 1: 0}
    assert pair_items([], [1]) == pair_items([1], []) == {}


def test_values_are_counted_by_verdict(tmp_path):
    truths = {"a": {"total": 5.0, "tax": 1, "vendor": "Tern", "item": "rope"}, "lost": {"total": 5}}
    extracted = {"total": 5, "tax": 1, "vendor": "Fern", "item": "hope", "unjudged": 1}
    assert score(tmp_path, truths, {"a": (extracted, ["tax", "vendor", "items.0"])}) == [
        "a: tax is right but flagged",
        'a: vendor is wrong and flagged: got "Fern", true "Tern"',
        'a: item is silently wrong: got "hope", true "rope"',
        "lost: not extracted",
        "Fields, of 5 values: 1 right (20.0%), 1 right but flagged (20.0%), 1 wrong and flagged (20.0%), "
        "1 silently wrong (20.0%), 1 not extracted (20.0%)",
    ]


def test_items_are_counted_apart_from_values(tmp_path):
    truths = {
        name: {"items": [{"amount": 1}, {"amount": 2}]} for name in ("flagged", "silent", "lost", "long")
    }
    outputs = {
        "flagged": ({"items": [{"amount": 1}, {"amount": 7}]}, ["items.1.amount"]),
        "silent": ({"items": [{"amount": 2}]}, []),
        "long": ({"items": [{"amount": 2}, {"amount": 1}, {"amount": 1}]}, []),
    }
    *notes, totals = score(tmp_path, truths, outputs)
    assert 'flagged: items (flagged) got the false {"amount": 7}' in notes
    assert 'silent: items (no flag) lacks the true {"amount": 1}' in notes
    assert totals.startswith("Fields, of 0 values")
    assert totals.endswith(
        "Items, of 8: 4 right (50.0%), 1 wrong or missing in lists with no flag (12.5%), 1 extra"
    )
