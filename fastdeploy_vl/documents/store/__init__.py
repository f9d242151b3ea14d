"""Takes `PageResult`s and records of fields, and keeps the output folder. Nothing else reads stored JSON.

Start at `folder.py`. `layout.py` shows what lies where, and `migration.py` is all that knows older formats.
"""
