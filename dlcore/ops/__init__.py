"""Implements tensors, autograd, and the rule for each operation."""
