"""Writes text that a model or a file supplied, copes with unwritable streams, and ends on a signal."""

import contextlib
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TextIO

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SHOW_CURSOR = b"\x1b[?25h"
SIGNAL_STATUS_BASE = 128  # By the shell's convention, the exit status is this plus the signal's number.


def printable(text: str, stream: TextIO) -> str:
    """Escapes what the stream cannot encode and, on a terminal, the characters that would control it."""
    if stream.isatty():
        text = _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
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
def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Sends SIGINT and SIGTERM to `handler` within the block."""
    previous_handlers = {}
    for number in (signal.SIGINT, signal.SIGTERM):
        previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def exit_immediately_on_signal() -> contextlib.AbstractContextManager[None]:
    """Makes a signal end the process at once, even in a kernel.

    The work in the block must be able to resume from any state of its files.
    """

    def exit_immediately(number: int, _frame: FrameType | None) -> None:
        message = b"stopped; the same command goes on from here\n"
        if sys.stderr.isatty():
            message = _SHOW_CURSOR + b"\n" + message  # The progress bar has hidden the cursor.
        with contextlib.suppress(OSError):
            os.write(2, message)
        os._exit(SIGNAL_STATUS_BASE + number)

    return handle_stop_signals(exit_immediately)
