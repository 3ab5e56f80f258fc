"""Tests of the CUDA backend, and the harness that runs it on a machine with no GPU."""
