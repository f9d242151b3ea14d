"""Results to Markdown, chunks, CSV and drawings."""
