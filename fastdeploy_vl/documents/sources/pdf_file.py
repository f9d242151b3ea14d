"""Keeps a PDF open in PDFium from one page to the next.

Opening a file and finding a page take time in proportion to its page count, so doing that for every page
would be quadratic. But PDFium keeps each stream that it has read until the file closes, so it is opened anew
from time to time.
"""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium  # type: ignore[import-untyped]

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.sources import outline, portfolio, xfa

_PDFIUM = threading.RLock()  # PDFium is not thread-safe, even across documents.

_MAX_HELD_BYTES = 32 << 20  # A file is opened anew once the pages in use have had about this much of it.
_MAX_LOADS = 100  # It is also opened anew after this many pages, as some may be far larger than the average.


class PdfFile:
    """A PDF that any thread may use. Its pages can still be loaded after `close`, though more slowly."""

    def __init__(self, source: Path | bytes, password: str | None) -> None:
        self._source = source
        self._document: Any = None
        self._loads = 0
        self._closed = False
        self.password: str | None = None  # This is the password that the file turned out to need.

        with _PDFIUM, contextlib.closing(self._unlock(password)) as document:
            self.form_data = xfa.data_of(document)
            self.page_count = len(document)
            self.bookmarks = outline.bookmarks_by_page(document)
            self.attached_names = portfolio.attached_names(document)

        file_bytes = source.stat().st_size if isinstance(source, Path) else len(source)
        self._max_loads = min(_MAX_HELD_BYTES * self.page_count // file_bytes, _MAX_LOADS)

    @contextlib.contextmanager
    def page(self, number: int) -> Iterator[Any]:
        """Loads a page. Whatever the caller changes on it is forgotten afterwards."""
        with _PDFIUM:
            try:
                if self._document is None:
                    self._document = self._open_with_forms()
                self._loads += 1
                with contextlib.closing(self._document[number - 1]) as page:
                    yield page
            except InputError:
                raise
            except (pdfium.PdfiumError, ValueError, ZeroDivisionError) as error:
                raise InputError(f"the page is damaged ({error})") from None
            finally:
                if self._closed or self._loads >= self._max_loads:
                    self._release()

    def close(self) -> None:
        with _PDFIUM:
            self._closed = True
            self._release()

    def _release(self) -> None:
        if self._document is not None:
            self._document.close()
        self._document = None
        self._loads = 0

    def _unlock(self, password: str | None) -> Any:
        """Tries without the password first, since PDFium refuses one for a file that needs none."""
        try:
            return self._open()
        except InputError:
            if not password:
                raise
        self.password = password
        return self._open()

    def _open_with_forms(self) -> Any:
        document = self._open()
        # Without this, filled-in fields stay blank. A page that was split from its form still has them.
        document.get_formtype = lambda: pdfium.raw.FORMTYPE_ACRO_FORM
        document.init_forms()
        return document

    def _open(self) -> Any:
        try:
            return pdfium.PdfDocument(self._source, self.password)
        except pdfium.PdfiumError as error:
            raise self._refusal(error.err_code) from None

    def _refusal(self, code: int | None) -> InputError:
        if code == pdfium.raw.FPDF_ERR_PASSWORD and self.password:
            return InputError("the PDF is encrypted: the password is wrong", code="wrong_password")
        if code == pdfium.raw.FPDF_ERR_PASSWORD:
            message = "the PDF is encrypted: give its password with --password"
            return InputError(message, code="password_required")
        if code == pdfium.raw.FPDF_ERR_SECURITY:
            return InputError("the PDF is encrypted in an unknown way: save a copy without encryption")
        return InputError("the PDF is damaged, truncated or has no pages: get a whole copy of the file")
