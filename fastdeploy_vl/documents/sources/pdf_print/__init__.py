"""Makes the record of what a PDF page visibly prints. Hidden text goes no further than this package.

Start at `record.py`, which lists the steps. Every length is in the pixels of the rendered page, unless its
name says otherwise. An em is the font size.

A glyph is one drawn character, and a run is the glyphs of one PDF text object. A glyph's ink is what it
paints, and its advance is the width that it takes up in its line. It is sound if its characters can be
believed. A rule is a drawn straight line, such as a table's border.
"""
