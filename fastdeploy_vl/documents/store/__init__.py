"""Takes `PageResult`s and records of fields, and keeps the output folder. Nothing else reads stored JSON.

Start at `folder.py`. `layout.py` shows what lies where, and `migration.py` is all that knows older formats.

A source is an input file. Its version is the SHA-256 of its content. A name, or slot, is what its output
files are called, such as `report-2`, and the stem is that name without the added number. To publish is to
write those files from the saved pages. A reading is a page's cached result, and a row is a document's line in
fields.csv.
"""
