"""From what callers send to token ids and pixels. Nothing here imports Paddle."""
