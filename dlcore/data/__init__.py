"""Datasets, readers and batches."""

from typing import TYPE_CHECKING

from dlcore.lazy import lazy_names

if TYPE_CHECKING:
    from dlcore.data.dataset import Dataset
    from dlcore.data.idx import read_idx
    from dlcore.data.image_folders import image_folder
    from dlcore.data.images import read_image
    from dlcore.data.inputs import read_inputs
    from dlcore.data.loading import NAMES, load
    from dlcore.data.notes import DataWarning
    from dlcore.data.preparation import Preparation
    from dlcore.data.tables import read_table

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "Dataset": "dataset",
        "read_idx": "idx",
        "image_folder": "image_folders",
        "read_image": "images",
        "read_inputs": "inputs",
        "NAMES": "loading",
        "load": "loading",
        "DataWarning": "notes",
        "Preparation": "preparation",
        "read_table": "tables",
    },
)

__all__ = [
    "NAMES",
    "DataWarning",
    "Dataset",
    "Preparation",
    "image_folder",
    "load",
    "read_idx",
    "read_image",
    "read_inputs",
    "read_table",
]
