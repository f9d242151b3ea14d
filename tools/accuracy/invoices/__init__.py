"""Invents invoices from ten countries, and prints them with their true fields."""

from tools.accuracy.invoices.schema import SCHEMA
from tools.accuracy.invoices.writing import DEFAULT_COUNT, write_invoices

__all__ = ["DEFAULT_COUNT", "SCHEMA", "write_invoices"]
