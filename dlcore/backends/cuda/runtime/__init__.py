"""Runs lowered programs on a GPU: the device, its memory, input staging and CUDA graphs."""
