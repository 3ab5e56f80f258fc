"""Chooses the algorithm for each product and convolution, before pointwise operations are fused."""

from dlcore.ir.graph import Program

PRECISIONS = ("float32",)


def lower(program: Program, inference: bool) -> Program:
    return program
