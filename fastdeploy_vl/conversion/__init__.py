"""Writing a checkpoint in Paddle's layout."""
