"""Measures speed and memory, beside other engines. docs/benchmarks.md has the method."""
