"""Tensors, autograd, and the rule for each operation."""
