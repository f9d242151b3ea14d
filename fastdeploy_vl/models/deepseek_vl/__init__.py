"""DeepSeek-VL, in its 1.3B and 7B sizes. Messages and images go in, and the decoder's input comes out.

    image ─► padded square ─► SigLIP, and in 7B also SAM ─► aligner ─► decoder

Start at `model.py`. A checkpoint has the authors' layout (`config.py`) or that of transformers
(`transformers_config.py`), and both come down to `towers.py`. `processor.py` has the chat format and the
squares, and `chat_processor.py` offers the authors' processor interface to users.
"""
