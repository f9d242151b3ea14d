"""Takes a `Question` about an image, and gives the model's `Answer`.

Start at `asking.py`. The model is the `embedded` engine, a `remote` server or a `pool` of servers, and
`interface.py` says what those have in common.
"""
