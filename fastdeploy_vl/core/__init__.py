"""Errors, types, parameters and the host: what every other folder may import."""
