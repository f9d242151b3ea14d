"""The OpenAI-compatible server on the embedded engine."""
