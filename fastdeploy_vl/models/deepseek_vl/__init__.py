"""DeepSeek-VL: 1.3B and 7B, in the authors' layout and in transformers'."""
