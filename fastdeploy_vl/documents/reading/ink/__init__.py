"""Takes a page's pixels, and gives the lines of text and the shapes on it. Start at `finding.py`."""
