"""Takes a `Page`, and gives its `PageResult`, in the same way for every family and backend.

Start at `pipeline.py`. `passes.py` lists what happens to a first reading, and `audit/` judges the result.

These terms are used throughout:

- The print is what a PDF stores about a page: its text layer, and the lines and rectangles that it draws.
- A reading is the model's reply about a page or a crop, parsed into elements.
- A word of the PDF is sound if its characters can be trusted. Unmapped glyphs, for example, cannot.
- Ink is what the pixels show, apart from the PDF's words and rules. Lettering is text that is only ink.
- A rule is a drawn straight line, either level (horizontal) or upright (vertical).
- A box is (left, top, right, bottom) in pixels, and an em is a length equal to the font size.
"""
