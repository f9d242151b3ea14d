"""Writes models for other runtimes: a checkpoint comes in, and a new folder with checksums goes out.

Start at `convert.py`, which writes a checkpoint in Paddle's layout, or at `export.py`, which saves an image
encoder as a static graph. `merged.py` caches a model with an adapter merged into it. All three write through
a `Destination`, so the folder appears whole or not at all.
"""
