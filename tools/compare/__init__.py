"""Compares our answers with the authors' implementation, token by token.

A model and images go in, and a verdict for each image comes out. Start at `__main__.py`. `reference.py` runs
in the authors' interpreter, and `verdict.py` judges what it returns.
"""
