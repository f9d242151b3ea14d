# deepseek-ai/deepseek-vl-7b-chat: 14.7 GB of weights, and 0.5 MB of cache a token.
max_model_len: 8192
max_num_seqs: 32
