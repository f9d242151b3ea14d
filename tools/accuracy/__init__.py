"""Measures how accurately `parse` reads pages. docs/documents.md has the method and the figures."""
