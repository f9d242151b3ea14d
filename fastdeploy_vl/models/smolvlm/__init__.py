"""SmolVLM and granite-docling, whose architecture is Idefics3. Messages and images go in, and text comes out.

Start at `model.py`, which joins `config.py` and `processor.py` with the encoder. For documents, start at
`recipe.py`. granite-docling replies in DocTags, which `doctags.py` reads and `spacing.py` tidies.
"""
