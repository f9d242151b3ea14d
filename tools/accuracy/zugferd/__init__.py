"""Makes a folder of pages from github.com/ZUGFeRD/corpus, whose PDFs carry their own fields as XML."""

from tools.accuracy.zugferd.writing import write_pages

__all__ = ["write_pages"]
