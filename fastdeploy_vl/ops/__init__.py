"""The ops: a typed function each, which runs our kernel where it can and else a plain-Paddle reference."""
