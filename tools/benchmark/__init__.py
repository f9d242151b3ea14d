"""Measures speed and memory, beside other engines. docs/benchmarks.md has the method.

A model and a workload go in, and a table or JSON comes out. Start at `speed.py`: it launches a `worker` for
each engine, and `turns.py` samples them. `commands/` holds the measurements of single features.

These terms recur:
- A peer is another engine that is measured beside ours: transformers, vLLM or llama.cpp.
- A shape is a published model's sizes, from `tools.shapes`. It runs with random weights.
- An axis is what `--scaling` varies: `context` (a prompt's tokens), `requests` (how many run at once) or
  `tiles` (a request's images). A point is the workload at one value on an axis.
- The ceilings are this machine's peak memory bandwidth and FLOPS.
"""
