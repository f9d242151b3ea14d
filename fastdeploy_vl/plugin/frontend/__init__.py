"""Runs in each process of FastDeploy's API server.

HTTP requests come in, and requests that cannot fail go out to the scheduler. Their tokens come back, and
become text here. Start at `gate.Gate`.

To "admit" a request is to check it and build its prompts, before FastDeploy sees it. An `Exchange` holds the
state of one HTTP request. A reply's "rules" are its grammar, stop conditions, bans and logit biases. A "cache
scope" comes from the API key and `cache_salt`, and requests share cached work only within one scope.
"""
