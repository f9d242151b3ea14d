"""PaddleOCR-VL: SigLIP at native resolution, on ERNIE 4.5 with 3D positions.

The model turns an image of one region into its text. Start at `model.py` and `processor.py` for that.
`recipe.py` turns a whole page into elements: `detector.py` finds its regions, `detections.py` filters and
groups them, and `outlines.py` cuts them out.
"""
