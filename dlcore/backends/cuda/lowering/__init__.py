"""Lowers a program to kernel launches, with one module for each family of kernels."""
