"""What a model's recorded program tells: its summary, and its translation to ONNX."""

from dlcore.export.onnx import export_onnx
from dlcore.export.summarizing import summary

__all__ = ["export_onnx", "summary"]
