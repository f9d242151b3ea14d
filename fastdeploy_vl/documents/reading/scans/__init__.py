"""Checks a reading by its ink, wherever a PDF has no sound words: on scans, photos and lettering.

`suspicion.py` marks the elements that do not suit their ink, and `rereading.py` reads that ink again.
An amount of ink is measured as an extent: the sum of each line's width divided by its height.
"""
