"""Measures speed and memory, beside other engines. docs/benchmarks.md has the method.

A model and a workload go in, and a table or JSON comes out. Start at `speed.py`: it launches a `worker` for
each engine, and `turns.py` samples them. `commands/` holds the measurements of single features.
"""
