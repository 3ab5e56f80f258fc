"""Datasets, readers and batches."""

from dlcore.data.dataset import Dataset
from dlcore.data.idx import read_idx
from dlcore.data.loading import load

__all__ = ["Dataset", "load", "read_idx"]
