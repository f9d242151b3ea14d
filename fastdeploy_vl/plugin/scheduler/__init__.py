"""Runs in the process of FastDeploy's engine, which schedules requests and collects the workers' tokens.

FastDeploy loads `tokens.TokenCollector` there, so start at that.

A slot is a running request's row in the worker's batch, and blocks are those of the KV cache. FastDeploy's
resource manager gives out both, and makes the tasks that tell the worker what to do with each slot.
"""
