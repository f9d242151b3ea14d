"""Holds what our server and FastDeploy's share of OpenAI's protocol.

An HTTP request comes in. Out goes a checked body, or an `ApiError` in OpenAI's shape.

    entrance (id, log, CORS, callers, key) ─► body (JSON) ─► requests (fields) ─► names (which model)

Start at `entrance.py`. `limits.py` has the bounds, `events.py` encodes streams, and `conversions.py` answers
the routes that need no decoder.
"""
