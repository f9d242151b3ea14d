"""Compares our answers with the authors' implementation, token by token."""
