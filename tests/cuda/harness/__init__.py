"""Runs the CUDA backend with no GPU: its own Python code, and the very source that CuPy would compile."""
