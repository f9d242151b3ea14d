"""Measures how accurately `parse` reads pages. docs/accuracy.md has the method and the figures.

A folder of pages with their truth and the output of `parse` go in, and a report comes out. Start at
`__main__.py`, which lists the measures and the commands that make such folders.

The truth is what a document is known to say, kept in a file beside it. A flag is the warning of `parse` that
a page or a field may be wrong, so a mistake without a flag is called silent.
"""
