"""DeepSeek-VL2: tiny, small and the full model."""
