"""Takes `PageResult`s, and gives Markdown, JSON, chunks, CSV and drawings. It writes no file.

Start at `blocks.py`, which turns pages into the blocks that Markdown, chunks and tables are made from.
"""
