"""Runs in each of FastDeploy's workers, one for each GPU.

The scheduler's tasks come in, and sampled tokens go out. Start at `runner.Runner`, and at `model` for
the layers.

A slot is a running request's row in the batch, and `request.idx` is its number. `share_inputs` holds
FastDeploy's tensors for all slots. A reply's "rules" are its grammar, stop conditions, bans and logit biases.
The "closing token" is an id outside the vocabulary that FastDeploy gets as the end token: see `plugin.tasks`.
"""
