"""Recognises a dataset's folder layout: which folders are splits, such as train/, and which are classes."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from dlcore.data.folders import entries, files_under, stem, suffix
from dlcore.data.notes import Notes, some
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
_TRAIN_WORD = re.compile(r"train(ing|[-_ ]?val)?", re.IGNORECASE)
_TEST_WORD = re.compile(r"test(ing)?|eval(uation)?|val(id(ation)?)?", re.IGNORECASE)
_FILLER = re.compile(r"[\W\d_]|images?|data|set")
_STORAGE_NAME = re.compile(
    r"(images?|imgs?|masks?|annotations?|data(set)?|.*images?[-_ ]?part)[-_ ]?\d*", re.IGNORECASE
)
_EXTRAS_NAME = re.compile(r"(.*[-_ ])?(samples?|examples?|demos?|extras?|previews?)([-_ ].*)?", re.IGNORECASE)
_CAMERA_NAME = re.compile(r"[1-9]\d\d[A-Z_][A-Z\d_]{4}")  # as 100APPLE in a camera's DCIM folder
_PHOTO_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
}


def is_photo(path: Path) -> bool:
    return suffix(path) in _PHOTO_SUFFIXES


def split_of(path: Path, version: int = VERSION) -> str | None:
    """Returns the split that a name stands for: "train", "prediction", one of `HELD_OUT`, or None."""
    name = path.name if path.is_dir() else "test" if suffix(path) == ".test" else stem(path)
    match = (_ANY_NAME if version > 1 else _PLAIN_NAME).fullmatch(name)
    return match and next(split for split, text in match.groupdict().items() if text)


def by_split(paths: Iterable[Path], version: int) -> dict[str, Path]:
    """Maps the training and held-out splits to their paths. test/ is preferred to test2/."""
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
    """Maps each split of a folder of photos to its path. It is empty if "train" is just a class."""
    inner = entries(folder)[0]
    found = by_split(inner, version)
    if version > 1:
        found = {split: unwrapped(path) for split, path in found.items()}
    if "train" not in found:
        return {}
    train_folders = len(entries(found["train"])[0])
    has_other_splits = version > 1 and ((len(found) > 1 and train_folders) or all(map(split_of, inner)))
    return found if has_other_splits or len(found) == len(inner) or train_folders > 1 else {}


def _photo_folders(folder: Path) -> list[Path]:
    return [inner for inner in entries(folder)[0] if any(map(is_photo, files_under(inner)))]


def _without(word: re.Pattern[str], paths: Iterable[Path]) -> dict[str, Path]:
    """Maps what is left of each name that contains `word` to its path."""
    return {_FILLER.sub("", word.sub("", p.name).lower()): p for p in paths if word.search(p.name)}


def _why_not_classes(folder: Path) -> str | None:
    """Returns the reason why the folders in `folder` cannot be classes, with advice, or None."""
    held = {inner: _photo_folders(unwrapped(inner)) for inner in _photo_folders(folder)}
    if len(held) < 2:
        return None
    names = {
        inner: {path.name for path in paths if not (split_of(path) or _CAMERA_NAME.fullmatch(path.name))}
        for inner, paths in held.items()
    }
    counts = Counter(name for own in names.values() for name in own)
    shared = sorted(name for name, count in counts.items() if count > 1)
    if len(alike := [inner for inner, own in names.items() if len(own.intersection(shared)) > 1]) > 1:
        return (
            f"{some(path.name for path in alike)} each hold the folders {some(shared)}. If the outer folders "
            "are the classes, move the photos up into them. If the inner ones are, lay the photos out as "
            f"train/CLASS and test/CLASS, or give one folder, such as {alike[0]}"
        )
    trains, tests = _without(_TRAIN_WORD, held), _without(_TEST_WORD, held)
    if pairs := [(path.name, tests[rest].name) for rest, path in trains.items() if rest in tests]:
        return (
            f"{some(pairs[0])} look like a training part and a test part. Lay the photos out as train/CLASS "
            "and test/CLASS, or give a table of file names and classes with --labels"
        )
    nested = [inner for inner, paths in held.items() if len(paths) > 1]
    for inner in nested:
        has_parts = any(split_of(path) == "train" and len(_photo_folders(path)) > 1 for path in held[inner])
        is_wrapper = len(nested) == 1 and (
            _STORAGE_NAME.fullmatch(inner.name)
            or all(split_of(path) or _EXTRAS_NAME.fullmatch(path.name) for path in held if path != inner)
        )
        repeats_its_siblings = len(names[inner] & {path.name for path in held if path != inner}) > 1
        if has_parts or is_wrapper or repeats_its_siblings:
            return f"{inner.name!r} holds {some(path.name for path in held[inner])}. Give {inner} as the data"
    if all(_STORAGE_NAME.fullmatch(inner.name) for inner in held):
        return (
            f"{some(inner.name for inner in held)} only say what is stored. Name a folder after each class, "
            "or give a table of file names and classes with --labels"
        )
    return None


def class_folders(folder: Path) -> list[Path]:
    """Returns the class folders of the training photos under `folder`, or none if they are not sorted."""
    folder = unwrapped(folder)
    folder = split_folders(folder, VERSION).get("train", folder)
    found = _photo_folders(folder)
    return found if len(found) > 1 and not _why_not_classes(folder) else []


def expect_classes(folder: Path, notes: Notes) -> None:
    """Raises if the folders in `folder` are parts of a dataset or wrappers, and not classes."""
    if reason := _why_not_classes(folder):
        raise FileError(f"the folders in {folder} are not read as classes: {reason}")
    parts = (path for inner in entries(folder)[0] for path in entries(inner)[0])
    if held := next((path for path in parts if split_of(path) in HELD_OUT), None):
        notes.warn(
            f"Folders such as {held} are read with the rest of their class. To keep them as the test part, "
            "lay the photos out as train/CLASS and test/CLASS."
        )
