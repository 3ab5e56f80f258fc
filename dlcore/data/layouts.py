"""Tells folders and files that are parts of a dataset, such as train/ and test/, from classes."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from dlcore.data.folders import entries, stem, suffix
from dlcore.data.notes import some
from dlcore.data.preparation import VERSION
from dlcore.errors import FileError

HELD_OUT = ("test", "validation", "evaluation")  # in order of preference
_PLAIN_NAME = re.compile(
    r"(.*[-_. ])?((?P<train>train(ing)?)|(?P<test>test(ing)?)|(?P<validation>val(id|idation)?))"
    r"([-_ ]?(set|data|images))?",
    re.IGNORECASE,
)
_ANY_NAME = re.compile(  # from version 2 on
    r"(.*[-_. ])?((?P<train>train(ing)?|训练|訓練|学習|학습|entrenamiento|treino|entra[iî]nement)"
    r"|(?P<test>test(ing|e)?|测试|測試|テスト|테스트|prueba)|(?P<validation>val(id|idation)?|验证|驗證|検証|검증)"
    r"|(?P<evaluation>eval(uation)?|dev|holdout)|(?P<prediction>pred(ict(ions?)?)?|unlabell?ed|预测|.*submission))"
    r"([-_ ]?(set|data(set)?|images?|imgs?|labels|dir|集|数据集?))?[-_ ]?\d{0,4}",
    re.IGNORECASE,
)
_PHOTO_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
}


def is_photo(path: Path) -> bool:
    return suffix(path) in _PHOTO_SUFFIXES


def split_of(path: Path, version: int = VERSION) -> str | None:
    """The part that a folder or a file is named as: "train", "prediction", or one of `HELD_OUT`."""
    name = path.name if path.is_dir() else "test" if suffix(path) == ".test" else stem(path)
    match = (_ANY_NAME if version > 1 else _PLAIN_NAME).fullmatch(name)
    return match and next(split for split, text in match.groupdict().items() if text)


def by_split(paths: Iterable[Path], version: int) -> dict[str, Path]:
    """The training part and the held-out parts among `paths`. test/ is preferred to test2/."""
    found: dict[str, list[Path]] = {}
    for path in paths:
        if (split := split_of(path, version)) in ("train", *HELD_OUT):
            found.setdefault(str(split), []).append(path)
    for split, named in found.items():
        found[split] = named = [path for path in named if split_of(path, 1)] or named
        if len(named) > 1 and "train" in found:
            raise FileError(f"both {named[0]} and {named[1]} look like the {split} data: give one of them")
    return {split: named[0] for split, named in found.items()}


def unwrapped(folder: Path) -> Path:
    """Looks through folders that only hold another, as in seg_train/seg_train/CLASS."""
    inner, files = entries(folder)
    if len(inner) != 1 or inner[0].is_symlink() or any(map(is_photo, files)):
        return folder
    is_wrapper = inner[0].name.lower() == folder.name.lower() or entries(inner[0])[0]
    return unwrapped(inner[0]) if is_wrapper else folder


def split_folders(folder: Path, version: int) -> dict[str, Path]:
    """The parts of a folder of photos. It has none if "train" is one class among others."""
    inner = entries(folder)[0]
    found = by_split(inner, version)
    if version > 1:
        found = {split: unwrapped(path) for split, path in found.items()}
    if "train" not in found:
        return {}
    has_company = version > 1 and (len(found) > 1 or all(split_of(path) for path in inner))
    return found if has_company or len(found) == len(inner) or len(entries(found["train"])[0]) > 1 else {}


def expect_classes(folder: Path) -> None:
    """Raises if the folders in `folder` hold folders of the same names, which classes never do."""
    held = {inner: {path.name for path in entries(unwrapped(inner))[0]} for inner in entries(folder)[0]}
    counts = Counter(name for names in held.values() for name in names)
    shared = sorted(name for name, count in counts.items() if count > 1)
    alike = [inner for inner, names in held.items() if len(names.intersection(shared)) > 1]
    if len(alike) > 1:
        raise FileError(
            f"the folders {some(path.name for path in alike)} in {folder} each hold the folders "
            f"{some(shared)}, so they are not read as classes. Lay the photos out as train/CLASS and "
            f"test/CLASS, or give one folder, such as {alike[0]}"
        )
