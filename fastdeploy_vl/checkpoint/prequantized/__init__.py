"""Reads checkpoints that other tools quantized: GPTQ, AWQ, compressed-tensors and bitsandbytes.

`settings` reads what a config declares, and `assembly` joins each matrix's stored tensors into one
`PrequantizedTensor`, which has the name and the shape of the original weight.
"""
