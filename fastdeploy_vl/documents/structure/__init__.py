"""Works out what only the whole document shows: running heads, heading levels and hyphens.

It takes `PageResult`s and gives them back with other categories and texts. Every element keeps its place
in its page's list. Start at `document.py`.
"""
