# deepseek-ai/DeepSeek-OCR and deepseek-ai/DeepSeek-OCR-2: 6.7 and 6.8 GB of weights.
max_model_len: 8192
max_num_seqs: 128
