"""The layers that models are built from, and how their weights load.

A layer is made from a `Placement`, its sizes and its tensors' prefix in the checkpoint, and calls `ops`.
Its parameters stay empty until `loading.py` streams the checkpoint into them. Start at `kit.py`, which lists
what a decoder needs, and at `embedded.py`, which supplies that for our own engine.
"""
