"""Checks the CUDA kernels on a GPU. It needs nvcc and torch, but neither Paddle nor this package."""
