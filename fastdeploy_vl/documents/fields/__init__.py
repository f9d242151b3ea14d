"""Takes `PageResult`s and a JSON Schema, and gives a `Record` of values and their flags.

Start at `extraction.py`.
"""
