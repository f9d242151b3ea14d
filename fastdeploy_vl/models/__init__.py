"""The shared towers and decoder, and one folder per family."""
