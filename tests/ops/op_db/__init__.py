"""Runs dlcore's functions on the sample inputs that PyTorch's wheel ships for its own tests (`op_db`).

`python -m tests.ops.op_db` prints how many of its entries dlcore has, and gets right.
"""
