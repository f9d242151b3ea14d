"""dots.ocr: a native-resolution tower on Qwen2. A page's image goes in, and its layout comes out as JSON.

Start at `model.py`, which joins `config.py` and `processor.py` with the encoder. For documents, start at
`recipe.py`: it asks with the prompt from `prompt.py`, and reads the reply with `layout.py`.
"""
