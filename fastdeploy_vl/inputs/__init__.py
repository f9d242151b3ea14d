"""Turns what callers send into token ids and pixels. Nothing here imports Paddle.

    messages ─► a family's `Processor`: template, tokenizer ─┐
    image ─► access, fetch ─► images ─► `Processor.plan` ────┼─► builder ─► `Prompt`
    embedding or bare array ─► features ─────────────────────┘

A prompt's cost is known from the images' headers. The files wait in `pending.py` until they are decoded, and
`patches.py` and `pixels.py` make the encoder's inputs. Start at `builder.py`.
"""
