"""Makes the record of what a PDF page visibly prints. Hidden text goes no further than this package.

Start at `record.py`, which lists the steps. Every length is in the pixels of the rendered page, unless its
name says otherwise. An em is the size of the type.
"""
