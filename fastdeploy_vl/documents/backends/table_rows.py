"""Splits a streaming reply into lines, and counts the table cells in each, in any notation that models use.

A table's row is one line here, even if it has line breaks or shares its line with other rows. The notations
are HTML, OTSL (which DocTags uses too), LaTeX, and pipes with or without the outer ones (as in a chart's
rows). Each may also stand inside a string of dots.ocr's JSON.
"""

import re
from typing import NamedTuple

# A row of this many characters would fill a dense page by itself, so a longer line is not a row.
MAX_ROW_CHARACTERS = 16_000

_CELL_TAG = re.compile(r"<(?:[felux]cel|[cr]hed|srow|t[dh])\b")
# HTML may leave out </tr>, and then the next <tr> ends the row.
_ROW_END_TAG = re.compile(r"</tr>|<tr\b|</table>|<nl>|</otsl>")

_LATEX_TABLES = "tabular|longtable"
_LATEX_GRIDS = rf"{_LATEX_TABLES}|array|[a-zA-Z]?matrix"
_LATEX_BEGIN = rf"\\begin\{{(?P<begin>{_LATEX_GRIDS})[x*]?\}}"
_LATEX_END = rf"\\end\{{(?P<end>{_LATEX_GRIDS})[x*]?\}}"
_LATEX_SEPARATOR = re.compile(r"(?<!\\)&")

# These pipes separate no cells: they are escaped, or are in a marker, a formula or a remark in parentheses.
_OTHER_PIPES = re.compile(
    r"""
    \\\|
    | <\| /? (?: ref | det | LOC_\d+ ) \|>
    | \\\[ .*? (?: \\\] | $ )
    | \\\( .*? (?: \\\) | $ )
    | \$\$ .*? (?: \$\$ | $ )
    | (?<!\w) \$ [^\s$] [^$]* (?<!\s) \$ (?!\d)  # As in Pandoc, the signs of two prices make no formula.
    | \( [^()]* \)
    """,
    re.VERBOSE,
)


class Line(NamedTuple):
    """A table's row, or a line of other text."""

    text: str  # It includes whatever ended it.
    num_cells: int
    is_row: bool  # A line with cells is not a row if it is too long for one.


class _Syntax(NamedTuple):
    """The patterns that end a line, which depend on whether the text is escaped for JSON."""

    line_end: re.Pattern[str]
    latex_row_end: re.Pattern[str]


_JSON_TEXT_START = r'(?P<json>"text"\s*:\s*")'
_PLAIN = _Syntax(
    line_end=re.compile(rf"\n|{_JSON_TEXT_START}|{_LATEX_BEGIN}"),
    latex_row_end=re.compile(rf"\\\\|{_LATEX_BEGIN}|{_LATEX_END}"),
)
# In JSON a backslash is doubled, so only one that stands alone before an "n" makes a line break.
_JSON = _Syntax(
    line_end=re.compile(rf'\n|(?<!\\)\\n|(?<!\\)"\s*\}}|{_JSON_TEXT_START}|{_LATEX_BEGIN}'),
    latex_row_end=re.compile(rf"\\\\\\\\|{_JSON_TEXT_START}|{_LATEX_BEGIN}|{_LATEX_END}"),
)


class LineSplitter:
    """Takes a reply piece by piece, and gives each line as soon as it has ended."""

    def __init__(self) -> None:
        self.unfinished = ""  # This is the text after the last line that ended.
        self._syntax = _PLAIN
        self._open_grids: list[str] = []  # These are LaTeX environments, from the outermost to the innermost.

    def add(self, text: str) -> list[Line]:
        """Returns the lines that this piece completes."""
        self.unfinished += text
        lines = []
        while True:
            ending = self._find_line_end()
            if ending is None:
                break
            num_cells = self._count_cells(self.unfinished[: ending.start()])
            lines.append(Line(self.unfinished[: ending.end()], num_cells, is_row=num_cells > 0))
            self.unfinished = self.unfinished[ending.end() :]
            self._follow_notation(ending)

        if len(self.unfinished) > MAX_ROW_CHARACTERS:
            lines.append(Line(self.unfinished, self.count_unfinished_cells(), is_row=False))
            self.unfinished = ""
            self._open_grids.clear()
        return lines

    def count_unfinished_cells(self) -> int:
        """Counts the cells that the unfinished line has so far."""
        return self._count_cells(self.unfinished)

    def last_cell_start(self) -> int:
        """Returns where the last cell of the unfinished line begins, given that the line has cells."""
        tags = list(_CELL_TAG.finditer(self.unfinished))
        if tags:
            return tags[-1].start()
        separator = "&" if self._open_grids else "|"
        return self.unfinished.rfind(separator)

    def _find_line_end(self) -> re.Match[str] | None:
        text = self.unfinished
        if self._open_grids:
            return self._find_latex_row_end()
        ending = self._syntax.line_end.search(text)
        first_cell = _CELL_TAG.search(text, 0, ending.start() if ending else len(text))
        if first_cell:
            return _ROW_END_TAG.search(text, first_cell.end())
        return ending

    def _find_latex_row_end(self) -> re.Match[str] | None:
        """Finds the end of a row, passing over the line breaks within a cell's braces."""
        depth = 0
        position = 0
        for ending in self._syntax.latex_row_end.finditer(self.unfinished):
            passed = self.unfinished[position : ending.start()]
            depth += passed.count("{") - passed.count("}")
            position = ending.start()
            is_line_break = ending.lastgroup is None
            if depth <= 0 or not is_line_break:
                return ending
        return None

    def _follow_notation(self, ending: re.Match[str]) -> None:
        """Notes the change of notation, if the mark that ended a line makes one."""
        if ending.lastgroup == "json":
            self._syntax = _JSON
            self._open_grids.clear()
        elif ending.lastgroup == "begin":
            self._open_grids.append(ending["begin"])
        elif ending.lastgroup == "end":
            self._open_grids.pop()

    def _count_cells(self, line: str) -> int:
        if self._open_grids:
            return _count_latex_cells(line, self._open_grids[-1])
        return len(_CELL_TAG.findall(line)) or _count_pipe_cells(line)


def _count_latex_cells(line: str, environment: str) -> int:
    num_separators = len(_LATEX_SEPARATOR.findall(line))
    # An array also serves to stack equations, and those are not a table.
    is_table = re.fullmatch(_LATEX_TABLES, environment) or (num_separators > 0 and "=" not in line)
    return num_separators + 1 if is_table else 0


def _count_pipe_cells(line: str) -> int:
    if "|" not in line:
        return 0
    line = line.strip()
    has_outer_pipes = line.startswith("|") and line.endswith("|")
    num_pipes = _OTHER_PIPES.sub("", line).count("|")
    if has_outer_pipes:
        return max(num_pipes - 1, 1)
    if line.startswith("|") or line.endswith("|"):
        return num_pipes
    return num_pipes + 1 if num_pipes else 0
