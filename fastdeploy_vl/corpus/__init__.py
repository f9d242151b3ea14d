"""Parses a corpus that is too large for one process: from any storage, in shards or on Ray.

    inputs ─► listing ─► planning ─► schedule ─► a worker: download, `Parser.parse`, upload
                            ▲            │
                          ledger ◄─ state: a record for each finished group ─► index.jsonl, fields.csv

The driver is the process that the user starts. It plans, hands out groups of files, and records what comes
back. Drivers share nothing but the output, and need no lock. Start at `api.py`.
"""
