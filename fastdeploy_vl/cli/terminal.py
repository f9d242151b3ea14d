"""Writing text that a model or a file supplied."""

import re
import sys
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str, stream: TextIO) -> str:
    """Escapes what the stream cannot encode and, on a terminal, the characters that would control it."""
    if stream.isatty():
        text = _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_result(line: str) -> None:
    print(printable(line, sys.stdout))


def print_note(line: str) -> None:
    print(printable(line, sys.stderr), file=sys.stderr)


def print_error(error: Exception) -> None:
    print_note(f"error: {' '.join(str(error).splitlines())}")
