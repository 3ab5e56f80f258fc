"""Prevents leakage across a split, by grouping duplicates and the rows of one person or thing.

Otherwise a model can score well by recognising a held-out sample, with nothing learned that carries over.
A key is an integer for each sample, and samples with equal keys belong together.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import combinations, islice
from typing import Any

import numpy as np

from dlcore.data.near_copies import near_copies, similar_arrays, similar_photos
from dlcore.data.notes import Notes, some

MIN_LEVELS = 20  # With fewer different values a column is a category, and rows repeat by nature.
_UNAVOIDABLE = "may be on both sides of the split, which could not be made otherwise."
_CHANCE_OF_REPEATS = 1e-3
_SIGNIFICANCE = 4.0  # standard errors, since hundreds of keys are tried
_ID_AGREEMENT, _DECIDING_AGREEMENT = 0.75, 0.9
_MAX_COLUMNS_COMBINED, _MAX_COMBINATIONS, _MAX_SMOOTH_KEYS, _ROWS_COMPARED = 40, 300, 10, 20_000
_CHANCE_OF_A_COPY, _MAX_GROUP_FRACTION, _BLOCK_BYTES = 0.05, 0.5, 2**24


def factorize(values: np.ndarray, are_missing_equal: bool = True) -> np.ndarray:
    """Returns an integer code for each value, counting from 0 in sorted order."""
    if values.dtype == object:
        indices = {value: index for index, value in enumerate(sorted(set(values)))}
        codes = np.fromiter(map(indices.__getitem__, values), np.int64, len(values))
    else:
        codes = np.unique(values, return_inverse=True)[1]
    if not are_missing_equal:
        gaps = np.flatnonzero(values == "" if values.dtype == object else np.isnan(values))
        codes[gaps] = codes.max() + 1 + np.arange(len(gaps))
    return codes


def _hashed(codes: np.ndarray, salt: int = 0) -> np.ndarray:
    """Hashes codes with SplitMix64. The sum of several columns' hashes is a key for their combination."""
    x = (codes.astype(np.uint64) + np.uint64((salt << 32) + 1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


class Agreement:
    """Measures how alike the targets of related rows are: 1 if they are the same, and about 0 by chance."""

    def __init__(self, targets: np.ndarray, are_classes: bool) -> None:
        self._are_classes, codes = are_classes, factorize(targets.reshape(len(targets), -1)[:, 0])
        shares = np.bincount(codes) / len(codes)
        self._y = codes if are_classes else (np.cumsum(shares) - shares / 2)[codes]  # Ranks bound outliers.
        self._chance_to_differ = 1 - (shares**2).sum()
        self._chance = self._chance_to_differ if are_classes else 2 * self._y.var()
        # In the file's order, consecutive rows of a time series would agree whatever their key.
        self._shuffled = np.argsort(_hashed(np.arange(len(codes))))

    def of_pairs(self, first: np.ndarray, second: np.ndarray) -> float:
        a, b = self._y[first], self._y[second]
        return float(1 - (a != b if self._are_classes else (a - b) ** 2).mean() / self._chance)

    def within(self, key: np.ndarray) -> float:
        """Returns the agreement of rows with equal keys, or 0 if chance could explain it."""
        rows, thinning = self._shuffled, -(-len(key) // _ROWS_COMPARED)
        if thinning > 1 and (key.dtype == np.uint64 or key.max() > _ROWS_COMPARED // 10):
            rows = rows[key[rows] % thinning == 0]  # Some keys, each with all of its rows.
        rows = rows[np.argsort(key[rows], kind="stable")]
        pairs = np.flatnonzero(key[rows[1:]] == key[rows[:-1]])
        if len(pairs) < len(rows) / 20 or not len(pairs) or not self._chance_to_differ:
            return 0.0
        agreement = self.of_pairs(rows[pairs], rows[pairs + 1])
        return agreement if agreement > _SIGNIFICANCE * self.standard_error(len(pairs)) else 0.0

    def standard_error(self, pairs: int) -> float:
        """Returns the standard error of the agreement of `pairs` independent pairs."""
        chance = min(self._chance_to_differ, 0.5)
        return float(np.sqrt((1 - chance) / chance / pairs))


def _entity_key(columns: dict[str, np.ndarray], codes: dict[str, np.ndarray], agreement: Agreement) -> Any:
    """Finds a composite key that acts as an ID, and returns its columns' names and its values, or None.

    Rows with the same values then share a target, and rows with the next values do not. For an age, or a
    town and a product, neighbours agree too.
    """
    count = len(next(iter(codes.values())))
    names = [name for name, column in codes.items() if 0 < column.max() < 0.9 * count]
    hashes = {name: _hashed(codes[name], salt) for salt, name in enumerate(names[:_MAX_COLUMNS_COMBINED])}

    def candidates() -> Iterator[tuple[Sequence[str], np.ndarray]]:
        yield from (([name], codes[name]) for name in names)
        small = (chosen for size in (2, 3) for chosen in combinations(hashes, size))
        # All but one: a visit's number, or its date, differs between the rows of a patient.
        large = (*combinations(hashes, len(hashes) - 1), tuple(hashes)) if len(hashes) > 3 else ()
        for chosen in (*islice(small, _MAX_COMBINATIONS), *large):
            yield chosen, reduce(np.add, (hashes[name] for name in chosen))

    smooth = 0
    for chosen, key in candidates():
        if (within := agreement.within(key)) < _ID_AGREEMENT:
            continue
        _, firsts, sizes = np.unique(key, return_index=True, return_counts=True)
        # A single column of text has been judged by the reader, which knows its name.
        is_category = len(chosen) == 1 and columns[chosen[0]].dtype == object
        if not is_category and (sizes > 1).sum() >= MIN_LEVELS:
            levels = [codes[name][firsts] for name in chosen]
            orders = (firsts[np.lexsort(levels[n:] + levels[:n])] for n in range(min(len(levels), 3)))
            by_chance = min(3 * agreement.standard_error(len(firsts)), 0.7 * within)
            if all(agreement.of_pairs(o[1:], o[:-1]) < max(within / 2, by_chance) for o in orders):
                return chosen, key
        smooth += 1
        if smooth == _MAX_SMOOTH_KEYS or (len(chosen) == 1 and within >= _DECIDING_AGREEMENT):
            break  # Real inputs explain the target.
    return None


def _copied_rows(codes: dict[str, np.ndarray]) -> np.ndarray:
    """Returns a key that groups duplicate rows, unless chance explains them, as with a few categories."""
    _, firsts, key = np.unique(
        sum(_hashed(column, salt) for salt, column in enumerate(codes.values())),
        return_index=True,
        return_inverse=True,
    )
    if len(firsts) == len(key):
        return key
    # How many rows would equal each one if the columns were independent: among the distinct rows, and all.
    expected, rate = np.full(len(firsts), float(len(firsts))), np.full(len(firsts), float(len(key)))
    for column in codes.values():
        expected *= np.bincount(column[firsts])[column[firsts]] / len(firsts)
        rate *= np.bincount(column)[column[firsts]] / len(key)
    # An oversampled row repeats far more often than a Poisson count of that rate would.
    repeats, log_factorials = np.bincount(key) - 1, np.cumsum(np.log(np.arange(len(key)).clip(1)))
    log_chance = repeats * np.log(rate.clip(1e-300)) - log_factorials[repeats]
    is_chance = (expected > _CHANCE_OF_A_COPY) & ((rate > 1) | (log_chance > np.log(_CHANCE_OF_REPEATS)))
    is_natural = is_chance[key] | (len(firsts) < MIN_LEVELS)
    return np.where(is_natural, len(firsts) + np.arange(len(key)), key)


def _jittered_rows(columns: dict[str, np.ndarray], codes: dict[str, np.ndarray]) -> np.ndarray | None:
    """Returns a key that groups rows whose measurements are nearly equal."""
    count = len(next(iter(codes.values())))
    measured = [columns[n] for n, c in codes.items() if columns[n].dtype != object and c.max() > count / 4]
    if len(measured) < 3 or not MIN_LEVELS < count <= _ROWS_COMPARED:
        return None
    x = np.column_stack(measured).astype(np.float64)
    return merge_components(
        np.arange(count), *near_copies(np.nan_to_num((x - np.nanmean(x, 0)) / np.nanstd(x, 0)))
    )


def _table_keys(parts: Sequence[Any]) -> Iterator[tuple[str, np.ndarray]]:
    tables = [part.columns() for part in parts]
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    codes = {name: factorize(column) for name, column in columns.items()}
    yield "Copies of a row", (copies := _copied_rows(codes))
    agreement = Agreement(np.concatenate([part.targets for part in parts]), bool(parts[0].classes))
    if (found := _entity_key(columns, codes, agreement)) and len(np.unique(found[1])) < len(
        np.unique(copies)
    ):
        yield f"Rows that are equal in {some(found[0])} share their target, as under an ID. They", found[1]
    elif (key := _jittered_rows(columns, codes)) is not None:
        is_common = len(np.unique(key)) < 0.75 * len(np.unique(copies))
        if is_common and agreement.within(key) >= _ID_AGREEMENT:
            yield "Near copies of a row", key


def _blocks(parts: Sequence[Any]) -> Iterator[np.ndarray]:
    for part in parts:
        step = max(1, _BLOCK_BYTES // part.inputs[:1].nbytes)
        yield from (part.inputs[start : start + step] for start in range(0, len(part), step))


def _keys(parts: Sequence[Any], notes: Notes) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each reason to keep samples together, with its key."""
    for name in parts[0].preparation.groups:
        if all(name in part.ids for part in parts):
            ids = np.concatenate([part.ids[name] for part in parts])
            yield f"Samples with the same {name!r}", factorize(ids, are_missing_equal=False)
    if parts[0].columns():
        yield from _table_keys(parts)
        return
    digests = [hashlib.sha256(x.tobytes()).digest()[:8] for block in _blocks(parts) for x in block]
    _, firsts, key = np.unique(
        np.frombuffer(b"".join(digests), np.uint64), return_index=True, return_inverse=True
    )
    if len(firsts) <= len(parts[0].classes) and len(firsts) < len(key):
        notes.warn("Each class is one sample, repeated, so a score says nothing about new samples.")
        return
    targets, distinct = np.concatenate([part.targets for part in parts]), np.arange(len(firsts))
    class_sizes = np.full(len(firsts), len(firsts))
    if parts[0].classes:
        class_sizes = np.bincount(targets[firsts])[targets[firsts]]
    if parts[0].preparation.kind == "image":  # Photos are also saved again, and resized.
        key = merge_components(distinct, *similar_photos(partial(_blocks, parts), firsts, class_sizes))[key]
    elif len(firsts) > MIN_LEVELS:
        # Samples with few degrees of freedom have close neighbours by chance, as a table's rows do.
        near = merge_components(distinct, *similar_arrays(_blocks(parts), firsts, class_sizes))[key]
        is_common = len(np.unique(near)) < 0.75 * len(firsts)
        if is_common and Agreement(targets, bool(parts[0].classes)).within(near) >= _ID_AGREEMENT:
            key = near
    yield "Copies of a sample", key


def merge_components(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Merges the groups of each pair of samples (union-find). A group is named by its first sample."""
    groups = groups.copy()
    while (groups[first] != groups[second]).any():
        a, b = groups[first], groups[second]
        np.minimum.at(groups, np.maximum(a, b), np.minimum(a, b))
        while (groups[groups] != groups).any():
            groups = groups[groups]
    return groups


def find_groups(parts: Sequence[Any], notes: Notes) -> np.ndarray:
    """Returns a group for each sample of the datasets `parts`, taken as one."""
    groups = samples = np.arange(sum(map(len, parts)))
    for what, key in _keys(parts, notes):
        _, firsts, codes = np.unique(key, return_index=True, return_inverse=True)
        merged = merge_components(groups, samples, firsts[codes])
        # Users and films, say, link nearly all ratings to each other.
        largest = max(
            _MAX_GROUP_FRACTION * len(key), int(np.bincount(codes).max()), int(np.bincount(groups).max())
        )
        if np.bincount(merged).max() > largest:
            notes.append(f"{what} {_UNAVOIDABLE}")
        elif (merged != groups).any():
            groups = merged
            count = len(np.unique(groups))
            notes.append(f"{what} stay on one side of the split: {len(key):,} samples form {count:,} groups.")
    return groups


def seen_in_training(training: Any, test: Any, warnings: list[str] | None = None) -> np.ndarray:
    """Returns, for each test sample, whether it is in a group with a training sample.

    `warnings` gets a note for each link between the two that is too widespread to be left out.
    """
    if not (training.finds_groups and test.finds_groups):
        return np.zeros(len(test), bool)
    groups = find_groups([training, test], notes := Notes())
    if warnings is not None:
        warnings += [note for note in notes if _UNAVOIDABLE in note]
    return groups[len(training) :] < len(training)
