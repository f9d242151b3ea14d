"""The embedded engine. It takes prompts, runs them with continuous batching, and gives replies and scores.

Start at `engine.py`, which is the interface, and go on to `loop.py`, the thread that runs each step. In a
step, `scheduler.py` chooses the tokens, `buffers.py` describes them to the model, `runner.py` computes them,
and the requests of `tasks.py` take the samples.
"""
