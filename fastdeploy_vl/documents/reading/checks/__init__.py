"""Checks of a first reading."""
