"""Takes a page's pixels, and gives the lines of text and the shapes on it. Start at `finding.py`.

`segmentation.py` does the work on pixels. `geometry.py` and `crops.py` work on the lines' boxes.
"""
