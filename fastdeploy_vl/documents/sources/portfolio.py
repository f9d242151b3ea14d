"""Names the files in a PDF portfolio. Its own page is only a cover."""

from typing import Any

from fastdeploy_vl.core.validation import brief

_MAX_NAMED_FILES = 10  # The rest are only counted, so that the note stays short.


def attached_names(document: Any) -> list[str]:
    """Gives the names of the files that a PDF holds, be it a portfolio or not."""
    return [document.get_attachment(index).get_name() for index in range(document.count_attachments())]


def problem(names: list[str]) -> str:
    """Says that a portfolio's files were not read, and what to do."""
    listed = ", ".join(brief(name) for name in names[:_MAX_NAMED_FILES])
    if len(names) > _MAX_NAMED_FILES:
        listed += f" and {len(names) - _MAX_NAMED_FILES} more"
    return (
        f"this PDF is a portfolio, and the files inside it were not read ({listed}): "
        "save them with a PDF viewer, and parse those"
    )
