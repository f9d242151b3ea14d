"""Takes a checkpoint, and gives its processor, its image encoder and its decoder.

    image ─► processor ─► tower ─► projector ─► arranged rows ─► decoder

Each folder is one family of models. The modules here are what the families share:

- `registry.py` finds a checkpoint's family, and `family.py` says what a family supplies. Start there.
- `decoder.py` is the one decoder, and `decoder_config.py` has all that differs between families.
- `encoder.py` and `native_resolution.py` are the bases of the image encoders. `features.py` runs them.
- `siglip.py`, `clip.py`, `sam.py` and `qwen2_queries.py` are towers, and `projector.py` follows them.
- `embedded.py` assembles a whole model, and `standalone.py` hands its parts to users.
- `recipe.py` says how a family reads a page of a document.
"""
