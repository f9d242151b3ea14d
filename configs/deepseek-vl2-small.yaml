# deepseek-ai/deepseek-vl2-small: 32.3 GB of weights.
max_model_len: 4096
max_num_seqs: 128
