"""The layers that models are built from, and how their weights load."""
