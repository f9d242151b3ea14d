"""Takes a file, and gives its `Page`s: their pixels, and the words that a PDF visibly prints.

Start at `opening.py`. `finding.py` searches folders, and `isolated.py` opens uploads in a child process.
`printed.py` is the record of a PDF page's print, and `pdf_print/` makes it.
"""
