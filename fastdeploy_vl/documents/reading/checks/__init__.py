"""Takes a `Draft` of a page, and mends or flags it by the page's ink and its PDF's words.

Start at `../passes.py`, which lists the steps in order.
"""
