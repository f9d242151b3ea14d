"""PaddleOCR-VL: SigLIP at native resolution, on ERNIE 4.5 with 3D positions."""
