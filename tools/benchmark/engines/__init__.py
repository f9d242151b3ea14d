"""Has an `Adapter` for each engine, which implements `job.Engine`.

Each is imported only by an interpreter that has its engine. `ours.py` is the one to start at.
"""
