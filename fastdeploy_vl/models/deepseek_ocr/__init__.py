"""DeepSeek-OCR and DeepSeek-OCR-2: SAM and a second tower, before the decoder of DeepSeek-VL2-tiny."""
