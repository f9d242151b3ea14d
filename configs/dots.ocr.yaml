# rednote-hilab/dots.ocr and dots.mocr: 6.1 GB of weights. The largest page takes 14,400 tokens.
max_model_len: 32768
max_num_seqs: 64
