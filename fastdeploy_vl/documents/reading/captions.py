"""Tells a caption by its label and number, such as "Figure 3:"."""

import re

from fastdeploy_vl.documents.reading.lines import Line

_FIGURE = (
    r"fig(?:ure|ura|uur)?|abb(?:ildung)?|bild|chart|graph(?:ique)?|gr[aá]fico|diagram|illustration"
    r"|рис(?:унок)?|rys(?:unek)?|obr(?:ázek)?|图|圖|図|그림|شكل"
)
_TABLE = r"tab(?:le|leau|elle|ella|ela|la|el|ulka)?|cuadro|quadro|таблица|表|표|جدول"
_NUMBER = r"\.? ?(?:[A-Z]{0,3}[.-]?\d+(?:[.\-\u2013]\d+)*[a-z]?|[IVX]+\b)"
# A sentence that merely begins with a reference goes on in lower case, as in "Table 2 shows".
_NO_SENTENCE = r"(?![\d.]*,? [a-zà-ÿ])"

_FIGURE_CAPTION = re.compile(rf"\[?(?i:{_FIGURE}){_NUMBER}{_NO_SENTENCE}")
_TABLE_CAPTION = re.compile(rf"\[?(?i:{_TABLE}){_NUMBER}{_NO_SENTENCE}")


def is_caption(line: Line, *, of_figure: bool = False) -> bool:
    """Tells whether a line begins a caption. With `of_figure`, that of a table does not count."""
    if _FIGURE_CAPTION.match(line.text):
        return True
    return not of_figure and bool(_TABLE_CAPTION.match(line.text))
