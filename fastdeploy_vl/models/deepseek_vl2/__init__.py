"""DeepSeek-VL2: tiny, small and the full model. Messages and images go in, and the decoder's input comes out.

    image ─► global view and tiles ─► SigLIP ─► projector ─► rows with newlines and a separator ─► decoder

Start at `model.py`, which joins the parts. `config.py` reads config.json, and `processor.py` has the chat
format and the tiling. Two modules serve users directly: `chat_processor.py` offers the authors' processor
interface, and `grounding.py` reads the boxes in a reply.
"""
