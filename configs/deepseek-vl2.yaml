# deepseek-ai/deepseek-vl2: 54.9 GB of weights.
max_model_len: 4096
max_num_seqs: 128
