"""A page to its result."""
