"""Compares our answers with the makers' implementation, token by token."""
