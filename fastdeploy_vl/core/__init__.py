"""Errors, types, parameters and the host: what every other folder may import."""

__version__ = "0.1.0"
