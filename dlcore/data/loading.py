"""Data by name or by path."""

from os import PathLike
from pathlib import Path

from dlcore.data.dataset import Dataset
from dlcore.data.idx_folder import read_idx_folder
from dlcore.errors import FileError

FASHION_MINI = "fashion-mini"
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def load(name_or_path: str | PathLike[str]) -> tuple[Dataset, Dataset | None]:
    """`(train, test)` from "fashion-mini" or a folder of IDX files. With no test split, `test` is None."""
    if name_or_path == FASHION_MINI:
        return read_idx_folder(Path(__file__).with_name("fashion_mini"), _FASHION_CLASSES)
    path = Path(name_or_path).expanduser()
    if not path.is_dir():
        problem = "is a file: give the folder that holds it" if path.exists() else "does not exist"
        raise FileError(f'expected "{FASHION_MINI}" or a folder of IDX files, but {path} {problem}')
    return read_idx_folder(path)
