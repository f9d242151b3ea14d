"""The embedded engine. It takes prompts, runs them with continuous batching, and gives replies and scores.

Start at `engine.py`, which is the interface, and go on to `loop.py`, the thread that runs each step. In a
step, `scheduler.py` chooses the tokens, `buffers.py` describes them to the model, `runner.py` computes them,
and the requests of `tasks.py` take the samples.

A step is one forward pass of the decoder. Each token in it is a row of its tensors, and each sequence in it
has a slot, which is a place in the batch. A stage is a run of layers on one device, in pipeline parallelism.
"""
