"""Asks the model again about what it left out, where the printed words alone do not tell the structure.

Missed prose costs no request. A missed table, formula or diagram does.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import (
    CHART,
    FORMULA,
    LIST_ITEM,
    MARGINS,
    PICTURE,
    TABLE,
    TEXT,
    Element,
    area,
    expand,
    intersection,
)
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.ink.crops import crop_of, with_margin
from fastdeploy_vl.documents.reading.letters import long_words_of, tokens_of
from fastdeploy_vl.documents.reading.lines import (
    Line,
    are_level,
    box_of,
    lies_in,
    looks_like_math,
    text_rows,
    words_in,
)
from fastdeploy_vl.documents.reading.merging.placing import Placement
from fastdeploy_vl.documents.reading.tables.extent import table_lines
from fastdeploy_vl.documents.reading.tables.unruled import MAX_CELL_WIDTH, unruled_tables
from fastdeploy_vl.documents.records import Cause, Check, Doubt

_MAX_WORDS_IN_FORMULA = 2  # A line with more words is prose.
_MIN_ROWS_OF_VALUES = 3  # This many rows with several numbers are a table, or else a picture.
_MIN_FULL_ROW_CELLS = 3
_MAX_FORMULA_GAP = 1.2  # A formula's parts are at most this many ems apart.


def read_missed_regions(draft: Draft) -> Draft:
    if not draft.lines:
        return draft
    tables, formulas = _missed(draft)
    if draft.recipe.has_layout and (tables or formulas):
        _ask_about([*tables, *formulas], draft)
        tables, formulas = _missed(draft)

    for table in tables:
        draft.insert([Element(TABLE, "", box_of(table))])
        message = f"the model saw no table at {list(box_of(table))}, so its rows and columns are a guess"
        draft.doubts.append(Doubt(Cause.UNREAD, message))
    for formula in formulas:
        message = (
            f"a formula at {list(box_of(formula))} could not be read, and has only its printed characters"
        )
        draft.doubts.append(Doubt(Cause.UNREAD, message))
    return draft


def _missed(draft: Draft) -> tuple[list[list[Line]], list[list[Line]]]:
    """Gives the lines of each table, and of each formula, that no element has."""
    placement = Placement(draft.elements, draft.lines, draft.page, draft.ink)
    leftovers = placement.leftovers
    tables = [
        table_lines(rows, _without(leftovers, rows), None)
        for rows in unruled_tables(leftovers, placement.lines)
    ]

    tables = [table + _cells_read_as_text(table, placement) for table in tables]

    in_tables = {line for table in tables for line in table}
    short = [line for line in leftovers if line not in in_tables and not line.is_turned]
    formulas = [cluster for cluster in _clusters(short) if looks_like_math(cluster)]
    return tables, [formula for formula in formulas if not is_flat(formula, draft)]


def _cells_read_as_text(table: Sequence[Line], placement: Placement) -> list[Line]:
    """Gives the short texts beside a table's full rows, as a model may read its first columns as prose."""
    full_rows = [row for row in text_rows(table) if len(row) >= _MIN_FULL_ROW_CELLS]
    cells = []
    for index, element in enumerate(placement.elements):
        if element.category not in (TEXT, LIST_ITEM):
            continue
        for paragraph in placement.flow.paragraphs(placement.lines_of(index)):
            if all(line.width < MAX_CELL_WIDTH * line.size for line in paragraph):
                cells += [line for line in paragraph if any(are_level(row[0], line) for row in full_rows)]
    return cells if len(text_rows(cells)) > 1 else []


def _without(lines: Sequence[Line], others: Sequence[Line]) -> list[Line]:
    excluded = set(others)
    return [line for line in lines if line not in excluded]


def is_flat(formula: Sequence[Line], draft: Draft) -> bool:
    """Tells whether a formula is one row of sound characters, which can be written as they are."""
    surroundings = expand(box_of(formula), formula[0].size / 2)
    has_bar = any(lies_in(rule, surroundings) for rule in draft.page.printed.rules)
    is_sound = all(word.sound for word in words_in(formula))
    return (
        len(text_rows(formula)) == 1 and is_sound and not (has_bar or draft.ink.has_letters_in(surroundings))
    )


def _clusters(lines: Sequence[Line]) -> list[list[Line]]:
    """Groups the lines that nearly touch, as the parts of a formula do. Prose is in no group."""
    clusters: list[list[Line]] = []
    for line in lines:
        if len(long_words_of(line.text)) > _MAX_WORDS_IN_FORMULA:
            continue
        reach = expand(line.box, _MAX_FORMULA_GAP * line.size)
        near = [cluster for cluster in clusters if area(intersection(reach, box_of(cluster)))]
        clusters = [cluster for cluster in clusters if cluster not in near]
        clusters.append([*itertools.chain.from_iterable(near), line])
    return clusters


def _ask_about(blocks: Sequence[Sequence[Line]], draft: Draft) -> None:
    crops = []
    for block in blocks:
        box = geometry.with_neighbours(box_of(block), draft.ink.strays, block[0].size)
        crop = crop_of(with_margin(box, block[0].size, draft.page.box), _boxes_of(block))
        crops.append(crop._replace(category=FORMULA if looks_like_math(block) else TEXT))

    readings = draft.read_again([draft.recipe.crop_question(draft.page, crop) for crop in crops])
    for block, crop, reading in zip(blocks, crops, readings, strict=False):
        new = []
        for element in reading.elements:
            box = intersection(element.box or crop.box, crop.box)
            # A crop's edges are not the page's margins.
            category = TEXT if element.category in MARGINS else element.category
            if area(box) and _explains(element, block):
                new.append(replace(element, category=category, box=box))
        found = "\n".join(element.text for element in new)
        draft.checks.append(Check("second reading", crop.box, "no element has these words", found))
        draft.insert(new)


def _explains(element: Element, block: Sequence[Line]) -> bool:
    """Tells whether an element of a crop's reading says something about the crop's lines."""
    if element.category == FORMULA:
        return not element.doubt
    if element.category in (TABLE, PICTURE, CHART):
        return True
    rows_of_values = sum(sum(line.is_number for line in row) > 1 for row in text_rows(block))
    if rows_of_values >= _MIN_ROWS_OF_VALUES:
        return False  # As prose, they would lose their columns.
    printed = {token for line in block for token in tokens_of(line.text)}
    return not printed.isdisjoint(tokens_of(element.text))


def _boxes_of(lines: Sequence[Line]) -> Array:
    return np.array([line.box for line in lines], int).reshape(-1, 4)
