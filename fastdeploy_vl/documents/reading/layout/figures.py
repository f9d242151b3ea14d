"""Finds the figures: embedded images, and drawn ink that no word, rule or background explains.

A shade is a filled rectangle, and a mark is a graphic as small as a bullet. A figure's labels are lines of
the PDF's text, whereas its lettering is text that only the pixels show.
"""

from collections.abc import Sequence

import numpy as np

from fastdeploy_vl.core.elements import PICTURE, Box, area, around, expand, intersection, size_of
from fastdeploy_vl.documents.reading.captions import is_caption
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.flow import ends_sentence
from fastdeploy_vl.documents.reading.ink.finding import extent
from fastdeploy_vl.documents.reading.layout.axes import has_axis
from fastdeploy_vl.documents.reading.layout.block import Block, NotPlain
from fastdeploy_vl.documents.reading.layout.clusters import clusters_of
from fastdeploy_vl.documents.reading.layout.figure_extent import FigureExtents
from fastdeploy_vl.documents.reading.lines import Line, lies_in
from fastdeploy_vl.documents.reading.scans.uncovered import MIN_EXTENT

# These lengths are in ems of the page's body.
_MAX_STROKE_GAP = 0.5  # The strokes of one drawing lie this close together,
_MAX_PART_GAP = 1.2  # and so do the parts of one figure.
_MAX_MARK_SIZE = 2  # Anything smaller is a mark, such as a bullet or an icon.
_MAX_BAND_HEIGHT = 0.5  # Anything thinner is an ornamental line.
_MAX_LABEL_GAP = 1.3  # A label stands this close to its figure, or to another label.
_MAX_LABEL_WIDTH = 22  # A wider line is prose.
_MAX_CAPTION_GAP = 4.5
_MAX_BAR_GAP = 3
_MAX_AXIS_GAP = 3

_RULE_SLACK = 3  # Rules and shades that come within this many pixels touch.
_MIN_BARS = 3  # Fewer filled rectangles without text are an ornament, and no chart.
_MAX_FIGURE_SHARE = 0.75  # A picture on more of the page than this is its background, or a scan.
_MAX_LABEL_SHARE = 0.25  # Where text covers more of a picture than this, the text is what matters.
_MAX_LABEL_SIZE = 0.95  # Outside its figure, a label is a value or has at most this share of the body's size.
_MAX_BORDER_SHARE = 0.15  # A band across the page that takes more of it is a picture.
_MAX_FRAME_DEPTH = 1  # A frame has no ink further than this many ems from its edge.
_MAX_DRAWN_SHARE = 0.04  # A grid with drawn ink on more of its area is a chart's.

# A logo lies within this share of the page's height from its top or bottom, and is at most this wide.
_LOGO_MARGIN = 0.15
_MAX_LOGO_WIDTH = 0.5
_MAX_LOGO_LINES = 3


class Graphics:
    """The graphics that a page shows besides its words and rules."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._em = sheet.body_size
        printed = sheet.page.printed

        outlines = [side for shade in printed.shades for side in _sides_of(shade)]
        explained = [*outlines, *(checkbox.box for checkbox in printed.checkboxes)]
        explained += [word.box for word in printed.words]
        patches = sheet.ink.patches(explained, _MAX_STROKE_GAP * self._em)
        patches = [box for box in patches if not self._is_watermark(box)]
        # `_drawn` has all graphics. `_shapes` leaves out backgrounds and frames, and adds bar charts.
        self._drawn = [*patches, *printed.pictures]
        self._shapes = [box for box in self._drawn if not self._is_backdrop(box)]
        self._shapes += self._bar_charts()

        filled = self._lone_shades()
        self._bars = [shade for shade in filled if not self._is_mark(shade)]
        # Where rules meet, their corners look like marks.
        corners = [expand(rule, _RULE_SLACK) for rule in printed.rules]
        small = [box for box in [*self._shapes, *filled] if self._is_mark(box)]
        small = [box for box in small if size_of(box)[0] > _RULE_SLACK]
        self.marks = [box for box in small if not any(area(intersection(box, rule)) for rule in corners)]

    def has_drawing_in(self, box: Box) -> bool:
        """Tells whether a grid of rules has curves or bars in it, as that of a chart does."""
        drawn = [shape for shape in self._shapes if not self._is_mark(shape)]
        return sum(area(intersection(shape, box)) for shape in drawn) > _MAX_DRAWN_SHARE * area(box)

    def figure_blocks(self, free: Sequence[Line], tables: Sequence[Block]) -> list[Block]:
        """Gives each figure with its labels, which it takes from the `free` lines that no block has yet."""
        blocks: list[Block] = []
        free = list(free)
        for box in self._figure_boxes(tables):
            labels = self._labels_of(box, free)
            free = [line for line in free if line not in labels]
            box = around([box, *(line.box for line in labels)])
            blocks.append(Block(PICTURE, box, labels, self._doubt_about(box, labels, free)))
        return blocks

    def _bar_charts(self) -> list[Box]:
        """Gives the charts whose bars have text on them. Only a caption and an axis tell them from tables."""
        shades = self._sheet.page.printed.shades
        charts = []
        for cluster in clusters_of(shades, _MAX_BAR_GAP * self._em):
            box = around(shades[index] for index in cluster)
            if len(cluster) < _MIN_BARS or not self._has_caption(box, self._sheet.lines):
                continue
            beside = self._lines_in(expand(box, _MAX_AXIS_GAP * self._em))
            if has_axis([line for line in beside if not lies_in(line.box, box)]):
                charts.append(box)
        return charts

    def _has_caption(self, box: Box, lines: Sequence[Line]) -> bool:
        surroundings = expand(box, _MAX_CAPTION_GAP * self._em)
        return any(
            is_caption(line, of_figure=True) and area(intersection(line.box, surroundings)) for line in lines
        )

    def _lone_shades(self) -> list[Box]:
        """Gives the filled rectangles that are neither behind text, nor beside such a one, nor a border."""
        shades = self._sheet.page.printed.shades
        inner_page = expand(self._sheet.page.box, -_RULE_SLACK)
        lone = []
        for cluster in clusters_of(shades, _RULE_SLACK):
            own = [shades[index] for index in cluster]
            is_border = intersection(around(own), inner_page) != around(own)
            if not (is_border or any(map(self._lines_in, own))):
                lone += own
        return lone

    def _figure_boxes(self, tables: Sequence[Block]) -> list[Box]:
        """Groups the shapes and bars outside the tables into figures, and gives the box of each."""
        parts = [box for box in self._shapes if not self._is_mark(box) or self._has_lettering(box)]
        parts = [box for box in [*parts, *self._bars] if not any(lies_in(box, each.box) for each in tables)]
        boxes = []
        for cluster in clusters_of(parts, _MAX_PART_GAP * self._em):
            own = [parts[index] for index in cluster]
            bar_count = sum(box in self._bars for box in own)
            if bar_count == len(own) and bar_count < _MIN_BARS:
                continue
            box = self._with_axes(around(own))
            if min(size_of(box)) > _MAX_BAND_HEIGHT * self._em or self._has_lettering(box):
                boxes.append(box)
        boxes += self._captioned_figures(tables)
        return [around(boxes[index] for index in cluster) for cluster in clusters_of(boxes, 0)]

    def _captioned_figures(self, tables: Sequence[Block]) -> list[Box]:
        """Gives the drawings that a caption proves to be figures, each with all its rules and boxes."""
        lines = self._sheet.lines
        if not any(is_caption(line, of_figure=True) for line in lines):
            return []
        printed = self._sheet.page.printed
        parts = [*self._drawn, *printed.rules, *printed.shades]
        extents = FigureExtents(self._sheet, parts, [table.box for table in tables])
        grown: list[Box] = []
        for box in self._drawn:
            if self._is_mark(box) or any(lies_in(box, figure) for figure in grown):
                continue
            figure = extents.grown(box)
            if figure:
                grown.append(figure)
        return [figure for figure in grown if self._has_caption(figure, lines)]

    def _with_axes(self, box: Box) -> Box:
        """Takes in the rules that touch a drawing and lie mostly along it, such as a chart's axes."""
        reach = expand(box, _MAX_STROKE_GAP * self._em)
        rules = self._sheet.page.printed.rules
        return around([box, *(rule for rule in rules if 2 * area(intersection(rule, reach)) > area(rule))])

    def _labels_of(self, box: Box, free: Sequence[Line]) -> list[Line]:
        """Gives the lines inside a figure, and the labels that lie close to it or to its other labels."""
        labels = [line for line in free if lies_in(line.box, box)]
        if self._is_logo(box) and not labels:
            return []  # What stands beside a logo is a header, a footer or the page's number.
        candidates = [line for line in free if line not in labels and self._may_be_label(line)]
        while True:
            reach = expand(around([box, *(line.box for line in labels)]), _MAX_LABEL_GAP * self._em)
            near = [line for line in candidates if area(intersection(line.box, reach))]
            if not near:
                return labels
            labels += near
            candidates = [line for line in candidates if line not in near]

    def _may_be_label(self, line: Line) -> bool:
        if line.is_turned:
            return True
        if is_caption(line) or ends_sentence(line) or line.width > _MAX_LABEL_WIDTH * line.size:
            return False
        flow = self._sheet.flow
        upper = flow.line_above(line)
        if upper and flow.follows(upper, line) and not self._may_be_label(upper):
            return False  # It is the last line of a paragraph or caption.
        return line.is_number or line.size <= _MAX_LABEL_SIZE * self._em

    def _doubt_about(self, box: Box, labels: Sequence[Line], free: Sequence[Line]) -> str:
        """Says why the model must read a figure, or gives an empty string if it need not."""
        if self._has_lettering(box) and (labels or not self._is_logo(box)):
            return "a picture has lettering"
        if not labels:
            return ""
        # Labels stay out of the text, so only a caption or an axis proves that these are nothing more.
        has_caption = self._has_caption(box, free)
        has_prose = any(line.width > _MAX_LABEL_WIDTH * line.size for line in labels if not line.is_turned)
        text_area = sum(area(line.box) for line in labels)
        if (has_caption or has_axis(labels)) and not has_prose and text_area <= _MAX_LABEL_SHARE * area(box):
            return ""
        return "text stands in a picture"

    def _is_backdrop(self, box: Box) -> bool:
        """Tells whether something only lies behind or around printed text.

        It raises `NotPlain` if that thing fills most of the page and has lettering, as a scan does.
        """
        lines = self._lines_in(box)
        is_whole_page = area(box) > _MAX_FIGURE_SHARE * area(self._sheet.page.box)
        if is_whole_page and self._has_lettering(box):
            raise NotPlain("the page is a picture with lettering")
        if self._has_lettering(box):
            return False
        is_border = self._is_border(box) and not len(self._sheet.ink.lines_in(box))
        if not lines:
            return is_border
        is_frame = self._sheet.ink.is_bare(expand(box, -_MAX_FRAME_DEPTH * self._em))
        text_area = sum(area(intersection(line.box, box)) for line in lines)
        return is_whole_page or is_frame or is_border or text_area > _MAX_LABEL_SHARE * area(box)

    def _is_border(self, box: Box) -> bool:
        """Tells whether something runs along a whole side of the page, as an ornamental band does."""
        width, height = size_of(box)
        page_width, page_height = self._sheet.page.image.size
        is_band = width >= page_width - _RULE_SLACK and height < _MAX_BORDER_SHARE * page_height
        return is_band or (height >= page_height - _RULE_SLACK and width < _MAX_BORDER_SHARE * page_width)

    def _is_watermark(self, box: Box) -> bool:
        overlays = self._sheet.page.printed.overlays
        return any(2 * area(intersection(box, expand(word.box, self._em))) > area(box) for word in overlays)

    def _is_mark(self, box: Box) -> bool:
        return max(size_of(box)) < _MAX_MARK_SIZE * self._em

    def _is_logo(self, box: Box) -> bool:
        _, _, page_width, page_height = self._sheet.page.box
        in_margin = box[3] < _LOGO_MARGIN * page_height or box[1] > (1 - _LOGO_MARGIN) * page_height
        has_few_lines = len(self._sheet.ink.lines_in(box)) <= _MAX_LOGO_LINES
        return in_margin and has_few_lines and size_of(box)[0] <= _MAX_LOGO_WIDTH * page_width

    def _has_lettering(self, box: Box) -> bool:
        ink = self._sheet.ink
        lines = ink.lines_in(box)
        return extent(lines[np.asarray(ink.is_surely_text(lines))]) >= MIN_EXTENT

    def _lines_in(self, box: Box) -> list[Line]:
        return [line for line in self._sheet.lines if lies_in(line.box, box)]


def _sides_of(box: Box) -> list[Box]:
    left, top, right, bottom = box
    return [
        (left, top, right, top),
        (left, bottom, right, bottom),
        (left, top, left, bottom),
        (right, top, right, bottom),
    ]
