"""Summarises a model's traced program, and translates it to ONNX."""

from dlcore.export.onnx import export_onnx
from dlcore.export.summarizing import summary

__all__ = ["export_onnx", "summary"]
