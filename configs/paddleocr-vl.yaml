# PaddlePaddle/PaddleOCR-VL, 1.5 and 1.6: 1.8 GB of weights, on FastDeploy's own implementation.
max_model_len: 16384
max_num_seqs: 256
max_num_batched_tokens: 16384
gpu_memory_utilization: 0.7
