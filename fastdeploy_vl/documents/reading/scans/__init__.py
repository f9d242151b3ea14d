"""Checks a reading by its ink, wherever a PDF has no sound words: on scans, photos and lettering.

`suspicion.py` marks the elements that do not suit their ink, and `rereading.py` reads that ink again.
"""
