"""Takes a PDF's page, and gives its blocks in reading order, with no help from a model.

It decides only what is plain, which means that the PDF leaves no doubt about it. An uncertain block gets a
`doubt`, and the model reads that block. An uncertain page raises `NotPlain`, and the model reads all of it.
Start at `analysis.py`.
"""
