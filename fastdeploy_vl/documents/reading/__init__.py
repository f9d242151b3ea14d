"""Takes a `Page`, and gives its `PageResult`, in the same way for every family and backend.

Start at `pipeline.py`. `passes.py` lists what happens to a first reading, and `audit/` judges the result.
"""
