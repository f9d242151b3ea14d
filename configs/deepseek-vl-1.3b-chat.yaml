# deepseek-ai/deepseek-vl-1.3b-chat: 3.9 GB of weights.
max_model_len: 16384
max_num_seqs: 64
