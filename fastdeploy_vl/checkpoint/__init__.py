"""Finds a checkpoint and reads it: a folder or a hub id comes in, and a `Checkpoint` goes out.

A `Checkpoint` has the config and a `StoredTensor` for each weight, which is read only when asked. Start at
`source.py`. `adapter.py` reads LoRA adapters, and `identity.py` and `checksums.py` hash what was read. No
code of a checkpoint runs, and nothing here imports Paddle.
"""
