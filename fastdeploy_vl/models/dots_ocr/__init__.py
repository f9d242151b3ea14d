"""dots.ocr: a native-resolution tower on Qwen2."""
