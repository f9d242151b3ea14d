"""Makes the record of one PDF page, step by step."""

import contextlib
from collections.abc import Callable
from typing import Any

from PIL import Image

from fastdeploy_vl.core.elements import Box, area, intersection
from fastdeploy_vl.documents.sources.pdf_print import (
    accents,
    actual_text,
    checkboxes,
    markings,
    overlays,
    pitch,
    soundness,
)
from fastdeploy_vl.documents.sources.pdf_print.annotations import (
    Annotations,
    flattened_copy,
    read_annotations,
)
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph, read_glyphs, shift_small_forms
from fastdeploy_vl.documents.sources.pdf_print.graphics import Backdrop
from fastdeploy_vl.documents.sources.pdf_print.lines import find_lines
from fastdeploy_vl.documents.sources.pdf_print.objects import page_to_pixels, read_objects
from fastdeploy_vl.documents.sources.pdf_print.paths import read_shapes
from fastdeploy_vl.documents.sources.pdf_print.runs import Run, read_runs
from fastdeploy_vl.documents.sources.pdf_print.visibility import Renderings, Sight, look_at
from fastdeploy_vl.documents.sources.pdf_print.words import find_words
from fastdeploy_vl.documents.sources.printed import Printed

# A page with more characters would take too long, so it has no words, like a scan.
_MAX_CHARACTERS = 120_000
# The same goes for a page whose glyphs' boxes would cover it more than this many times.
_MAX_PAGE_COVERINGS = 8


def read_printed(
    page: Any, number: int, image: Image.Image, render: Callable[[Any], Image.Image], pixels_per_point: float
) -> tuple[Printed, list[str]]:
    """Gives what a page prints, and a problem for each font that could not be drawn.

    `image` is the rendered page, and `render` renders a page in the same way. The text of `page` is left
    invisible, so the page must be loaded anew for any further use.
    """
    annotations = read_annotations(page, page_to_pixels(page, image.size))
    with flattened_copy(page, number, annotations) as copy:
        if copy is not None and copy.get_size() == page.get_size():
            return _read_content(copy, annotations, image, render(copy), render, pixels_per_point)
    return _read_content(page, annotations, image, image, render, pixels_per_point)


def _read_content(
    page: Any,
    annotations: Annotations,
    shown: Image.Image,
    whole: Image.Image,
    render: Callable[[Any], Image.Image],
    pixels_per_point: float,
) -> tuple[Printed, list[str]]:
    page_box = (0, 0, *shown.size)
    to_pixels = page_to_pixels(page, shown.size)
    objects = read_objects(page, to_pixels)
    runs = read_runs(objects)
    drawn = _drawn_glyphs(page, runs, to_pixels, page_box)

    for run in runs:
        run.show(False)
    bare = render(page) if any(run.painted for run in runs) else whole
    sight = Sight([], [], set())
    if drawn:
        sight = look_at(drawn, runs, Renderings(shown, whole, bare, lambda: render(page)), pixels_per_point)
    problems = soundness.missing_font_problems(drawn, sight.inked)

    soundness.mark_unsound(sight.glyphs)
    pitch.measure_pitches(sight.glyphs)
    shift_small_forms(sight.glyphs)
    watermarks = overlays.find_watermarks(sight.glyphs, sight.overlapping, pixels_per_point)
    watermark_glyphs = accents.composed([glyph for glyph in sight.glyphs if glyph in watermarks])
    glyphs = accents.composed([glyph for glyph in sight.glyphs if glyph not in watermarks])
    glyphs = accents.with_ticks(glyphs, sight.overlapping)

    shapes = read_shapes(objects, page_box, pixels_per_point)
    backdrop = Backdrop(bare, pixels_per_point)
    rules = backdrop.rules(shapes.strokes)
    squares = checkboxes.find_checkboxes(shapes.frames, rules, glyphs, shown, pixels_per_point)
    all_checkboxes = checkboxes.without_repeats([*annotations.checkboxes, *squares], shown)
    glyphs, rules = checkboxes.without_their_parts(all_checkboxes, glyphs, rules, shown)

    shades = backdrop.shades(shapes.fills)
    hidden = [glyph for glyph in drawn if glyph not in sight.inked and not glyph.is_blank]
    links = markings.without_redacted(annotations.links, glyphs, hidden, shades, shown.size)
    markings.mark_links(glyphs, links, shown.size)
    strikes = markings.mark_struck(glyphs, rules, annotations.strikes, shown.size)
    rules = [rule for rule in rules if rule not in strikes]

    lines = find_lines(glyphs, rules, shown.size)
    words, line_numbers = overlays.split_off_line_numbers(find_words(lines), rules)
    watermark_words = find_words(find_lines(watermark_glyphs, [], shown.size), first_line=len(lines))
    printed = Printed(
        words=words,
        overlays=line_numbers + watermark_words,
        rules=rules,
        shades=shades,
        pictures=backdrop.pictures(shapes.images),
        checkboxes=all_checkboxes,
        pixels_per_point=pixels_per_point,
    )
    return printed, problems


def _drawn_glyphs(page: Any, runs: list[Run], to_pixels: Any, page_box: Box) -> list[Glyph]:
    """Gives the page's glyphs, hidden ones too, or none if there are too many."""
    if len(runs) > _MAX_CHARACTERS or not any(run.painted for run in runs):
        return []
    replacements = actual_text.take_off(runs)
    with contextlib.closing(page.get_textpage()) as text_page:
        if text_page.count_chars() > _MAX_CHARACTERS:
            return []
        glyphs = read_glyphs(text_page, runs, to_pixels)
    covered_area = sum(area(intersection(glyph.box, page_box)) for glyph in glyphs)
    if covered_area > _MAX_PAGE_COVERINGS * area(page_box):
        return []
    return actual_text.with_honest_replacements(glyphs, replacements)
