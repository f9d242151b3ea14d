"""Turns files into Markdown, chunks, tables and fields.

    file ─► sources ─► Page ─► reading ─► PageResult ─► store ─► structure ─► export ─► Markdown, chunks, CSV
                                  │                                └─► fields
                               backends

Start at `api.py`, which has `parse` and `read_pages`. `records.py` has the types that flow between the
stages, and `run.py` decides when each page is read.
"""
