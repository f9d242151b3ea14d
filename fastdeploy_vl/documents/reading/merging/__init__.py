"""Takes the model's elements and a PDF's lines, and gives elements that are written from the PDF's words.

Start at `merge.py`.
"""
