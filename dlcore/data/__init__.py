"""Datasets, readers and batches."""
