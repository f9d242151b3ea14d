"""Writes text that a model or a file supplied, copes with unwritable streams, and ends on a signal."""

import contextlib
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str, stream: TextIO) -> str:
    """Escapes what the stream cannot encode and, on a terminal, the characters that would control it."""
    if stream.isatty():
        text = _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class PrintableFormatter(logging.Formatter):
    """Formats log records for stderr. They may hold files' names."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), sys.stderr)


def print_result(line: str) -> None:
    print(printable(line, sys.stdout))


def print_note(line: str) -> None:
    """Prints to stderr. If that fails, there is nowhere to say so, and the work goes on."""
    with contextlib.suppress(OSError):
        print(printable(line, sys.stderr), file=sys.stderr)


def print_error(error: Exception) -> None:
    print_note(f"error: {' '.join(str(error).splitlines())}")


def replace_closed_streams() -> None:
    """Sends stdout and stderr to the null device if the process was started without them."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 (it stays open until the exit)


def flush_or_discard(stream: TextIO) -> OSError | None:
    """Flushes a stream, and returns the error if that fails.

    The stream then leads to the null device. Otherwise Python would try again as it exits, and complain.
    """
    try:
        stream.flush()
    except OSError as error:
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), stream.fileno())
        return error
    return None


@contextlib.contextmanager
def ending_quietly() -> Iterator[None]:
    """For work that resumes from any state of its files: a signal ends it at once, even in a kernel."""

    def end(number: int, _frame: object) -> None:
        cursor = b"\x1b[?25h\n" if sys.stderr.isatty() else b""  # the progress bar has hidden it
        with contextlib.suppress(OSError):
            os.write(2, cursor + b"stopped; the same command goes on from here\n")
        os._exit(128 + number)

    before = {number: signal.signal(number, end) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
