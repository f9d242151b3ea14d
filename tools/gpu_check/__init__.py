"""Checks the CUDA kernels on a GPU. It needs nvcc and torch, but neither Paddle nor an installed package.

The kernels' sources go in, and a summary and optional JSON come out. Start at `__main__.py`, which builds the
library and runs five parts. Each part lists its cases, and `isolation.py` runs them in child processes.

    compare    compare.py runs the sizes of cases.py on inputs.py's arguments, against references.py.
    models     models.py checks whole models with model_answers.py, and times them with model_speed.py.
    pipeline   pipeline.py runs small models on two GPUs.
    time       benchmark.py times each kernel beside peers.py.
    sanitize   sanitize.py runs the small comparisons under compute-sanitizer.

Whole models need Paddle's interface, which `stand_in/` provides over torch.
"""
