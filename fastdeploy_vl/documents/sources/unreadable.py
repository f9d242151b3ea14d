"""Says why a file is no document that we read, and what to do about it."""

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.inputs.images import FORMATS

_SAVE_AS_PDF = "save it as a PDF in the program that made it"
_CUT_OFF = "get a whole copy of the file"

# Each entry has how such files begin, what they are, and what to do.
_KINDS = (
    (b"PK\x03\x04", "an office document or a ZIP archive", f"{_SAVE_AS_PDF}, or unpack it"),
    (b"\xd0\xcf\x11\xe0", "an office document", _SAVE_AS_PDF),
    (b"{\\rtf", "an RTF document", _SAVE_AS_PDF),
    (b"\x89PNG", "a PNG that is truncated or damaged", _CUT_OFF),
    (b"\xff\xd8\xff", "a JPEG that is truncated or damaged", _CUT_OFF),
)


def unreadable(header: bytes) -> InputError:
    """Gives the error for a file with these first bytes, which is no PDF and has no image's header."""
    if not header:
        return InputError(f"the file is empty: {_CUT_OFF}")
    for signature, kind, advice in _KINDS:
        if header.startswith(signature):
            return InputError(f"the file is {kind}: {advice}")
    formats = ", ".join(["PDF", *FORMATS])
    return InputError(
        f"the file is not a PDF and not an image, or it is truncated: the formats are {formats}"
    )
