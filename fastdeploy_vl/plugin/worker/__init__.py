"""Runs in each of FastDeploy's workers, one for each GPU.

The scheduler's tasks come in, and sampled tokens go out. Start at `runner.Runner`, and at `model` for
the layers.
"""
