"""A file to its pages."""
