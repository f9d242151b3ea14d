# HuggingFaceTB/SmolVLM-256M-Instruct: 0.5 GB of weights.
max_model_len: 8192
max_num_seqs: 128
