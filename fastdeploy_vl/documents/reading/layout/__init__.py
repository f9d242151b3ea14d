"""Takes a PDF's page, and gives its blocks in reading order, with no help from a model.

It only decides what is plain. A block that it cannot vouch for says so, and a page that it cannot vouch for
raises `NotPlain`. Start at `analysis.py`.
"""
