"""Measures how accurately `parse` reads pages. docs/accuracy.md has the method and the figures.

A folder of pages with their truth and the output of `parse` go in, and a report comes out. Start at
`__main__.py`, which lists the measures and the commands that make such folders.
"""
