"""The ops: typed functions that run our kernel where they can, and a plain-Paddle reference elsewhere.

Tensors come in and go out, with tokens packed along the first axis. Start at `dense.py` for a typical op,
and at `native.py` for the choice between kernel and reference. `builder.py` compiles the kernels,
`selfcheck.py` compares them with the references, and `trust.py` decides from that which ones a GPU may run.

Packed means that the sequences lie end to end without padding. `cu_seqlens` then holds the row at which each
one starts, followed by the end of the last.
"""
