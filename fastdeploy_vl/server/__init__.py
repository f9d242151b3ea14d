"""The OpenAI-compatible server on the embedded engine, with the web page and `batch`.

Requests come in over HTTP or from a batch file, and replies go out in OpenAI's shapes. Start at `api.Api`,
which answers both. `run.serve` and `app` put it behind HTTP, and `batch.run_batch` feeds it a file.
"""
