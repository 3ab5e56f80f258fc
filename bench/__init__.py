"""Times dlcore beside PyTorch, JAX and ONNX Runtime. Run `python -m bench --help`."""
