"""Scripts for development. Run them from the checkout, as `python -m tools.<name>`."""
