"""DeepSeek-OCR and DeepSeek-OCR-2: SAM and a second tower, before the decoder of DeepSeek-VL2-tiny.

The model turns a page's image into Markdown with labels and boxes. Start at `model.py` and `processor.py` for
that. `recipe.py` asks about a page, and `layout.py` turns the reply into elements.
"""
