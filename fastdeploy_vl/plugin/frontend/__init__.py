"""Runs in each process of FastDeploy's API server.

HTTP requests come in, and requests that cannot fail go out to the scheduler. Their tokens come back, and
become text here. Start at `gate.Gate`.
"""
