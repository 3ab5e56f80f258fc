"""Decides whether a table's column is an input, an ID, or a leak of the target."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from dlcore.data.columns import Values
from dlcore.data.groups import MIN_LEVELS, Agreement, factorize
from dlcore.data.targets import fold_name

_ROW_ID = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid|key|no|nr|index|idx|row|number|#)\.?|id[\W_].*|unnamed: \d+)|.*[a-z](Id|ID)"
)
# These three match a name's words, in lower case and joined by spaces.
_ENTITY = re.compile(
    r"(.* )?(id|uuid|guid)|id .*|.*(编号|学号|工号)"
    r"|(patient|subject|participant|person|individual|respondent|user|customer|client|member|student"
    r"|employee|account|household|session|speaker|subj) ?(id|no|nr|nbr|num|number|code|key|name)?"
    r"|(case|record|encounter|pat|pt) ?(id|no|nr|nbr|num|number)|pid|sid|uid|mrn|usubjid"
)
_CATEGORY = re.compile(
    r"(.* )?(town|city|village|district|neighbou?rhood|county|state|province|region|country|zip|zipcode"
    r"|post ?code|postal|plz|product|item|sku|brand|make|model|manufacturer|shop|store|branch|department"
    r"|category|type|class|genre|species|occupation|job|colou?r|language|airport|airline|carrier"
    r"|station|origin|destination|location|route|street|zone|breed|variety|team|industry|sector|ort|stadt"
    r"|ville|ciudad|cidade)( ?(id|no|code|name))?"
    r"|.*(城市|地区|省份|邮编|产品|商品|品牌|类别)"
)
_POSTCODE = re.compile(r"(.* )?(zip|zip ?code|post ?code|postal code|plz)|邮编")
_ROWS_TRIED, _ROWS_COMPARED, _MIN_ROWS = 1000, 10_000, 20
_NUMBERS_ROWS = "it numbers the rows, like an ID"


class Role(NamedTuple):
    """A column's role.

    `reason` is why it is dropped, `is_group` says that it groups rows in a split, and `doubt` is a warning to
    show if it is kept.
    """

    reason: str | None = None
    is_id: bool = False
    is_group: bool = False
    doubt: str | None = None
    agreement: float = 0.0  # of the targets within a group


class RoleFinder:
    """Gives each column its role, by comparing it with the target `y`."""

    def __init__(self, y: Values, version: int) -> None:
        self._y, self._version = y, version
        self._agreement = cache(lambda: Agreement(y.array, y.kind == "category"))

    def role(self, values: Values, rows: np.ndarray | slice, is_unnamed: bool) -> Role:
        role, name = unique_role(values, is_unnamed), values.column.name
        if self._version < 2 or (role.reason and not role.is_id):
            return role
        values = Values(values.column, values.array[rows])
        if not role.is_id and repeats_target(values, self._y):
            return Role("it is the target under other names")
        if values.kind == "category" or names_an_entity(name) or role.is_id:
            repeating = repeating_role(values, self._agreement())
            if role.is_id:
                return role._replace(is_group=repeating.is_group, agreement=repeating.agreement)
            return repeating if repeating.reason or repeating.doubt else role
        return role


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def has_id_name(name: str) -> bool:
    return bool(_ROW_ID.fullmatch(name) or _ENTITY.fullmatch(_words(name)))


def names_an_entity(name: str) -> bool:
    """Whether the name says that each value stands for one person or thing, as `patient_id` does."""
    return bool(_ENTITY.fullmatch(_words(name)))


def is_code(values: Values) -> bool:
    """Whether whole numbers are labels, as in `store_id` and `zip`, or IDs too long for float64."""
    words = _words(values.column.name)
    if values.kind != "number" or not (_POSTCODE.fullmatch(words) or _ENTITY.fullmatch(words)):
        return False
    present = values.array[values.notna()]
    is_label = _POSTCODE.fullmatch(words) or _CATEGORY.fullmatch(words) or (abs(present) >= 2**53).any()
    return bool(is_label) and not (present % 1).any()


def unique_role(values: Values, is_unnamed: bool) -> Role:
    """Rules out a column that is empty, or that has another value in nearly every row."""
    name, present = values.column.name, values.array[values.notna()]
    count, is_named = len(present), bool(_ROW_ID.fullmatch(name))
    if not count:
        return Role("it is empty")
    if values.kind == "category":
        kinds = len(set(present))
        is_unique = kinds > max(20, count / 2) or (kinds == count and (count > 9 or is_named))
        return Role("most of its values occur once, like names or IDs", True) if is_unique else Role()
    head = present[:_ROWS_TRIED]
    if values.kind == "date" or count < 3 or (head % 1).any() or (present != np.floor(present)).any():
        return Role()
    if not is_named and len(np.unique(head)) < len(head):
        return Role()
    distinct, steps = np.unique(present), np.diff(present)
    is_count = count > 9 and distinct[0] in (0, 1) and distinct[-1] - distinct[0] == count - 1
    if (is_named or is_unnamed or is_count) and len(distinct) > 0.9 * count:
        return Role(_NUMBERS_ROWS, True)
    is_ordered = count > 9 and ((steps > 0).all() or (steps < 0).all())
    has_one_length = count > 49 and len(str(int(distinct[0]))) == len(str(int(distinct[-1])))
    is_suspect = (fold_name(name).endswith("id") and is_named) or is_ordered or has_one_length
    return Role(doubt="may be an ID: if it is, ignore it" if is_suspect else None)


def repeating_role(values: Values, agreement: Agreement) -> Role:
    """Tells an ID that repeats, such as a patient's, from a category, such as a town.

    A town that decides the target looks just like a patient with one diagnosis, so the name counts too.
    """
    words, codes = _words(values.column.name), factorize(values.array, are_missing_equal=False)
    sizes = np.bincount(codes[values.notna()], minlength=1)
    levels, is_entity, is_category = (
        np.count_nonzero(sizes),
        _ENTITY.fullmatch(words),
        _CATEGORY.fullmatch(words),
    )
    within, is_sparse = agreement.within(codes), levels >= 50 and sizes.sum() <= 10 * levels
    is_decisive = within >= (0.5 if is_sparse else 0.9)
    if is_entity:
        is_id = levels >= MIN_LEVELS and not is_category
        is_id = is_id or (is_decisive and levels >= (MIN_LEVELS if is_category else 6))
    else:
        is_id = is_decisive and levels >= MIN_LEVELS and not is_category
    if is_id and sizes.max() > 1:
        return Role(f"it is an ID with {levels:,} values that repeat", True, True, agreement=within)
    if is_id:
        return Role(_NUMBERS_ROWS, True)
    if is_decisive and levels >= 8:
        return Role(doubt="all but decides the target: to score on new values of it, give it as the group")
    return Role()


def repeats_target(values: Values, target: Values) -> bool:
    """Whether the column is the target under other names, or in other units. Classes come as labels."""
    classes, head = len(target.column.categories), values.array[:_ROWS_TRIED]
    if classes == 1 or (classes and len(np.unique(head)) > 2 * classes + 1):
        return False
    rows = np.flatnonzero(values.notna())
    if len(rows) < max(_MIN_ROWS, 0.8 * len(values.array)):
        return False
    if not classes:
        return _is_same_quantity(values, target, rows[:: 1 + len(rows) // _ROWS_COMPARED])
    # Each value goes with one class and each class with one value, but for a few typing errors.
    labels = target.array[rows]
    pairs, counts = np.unique(factorize(values.array[rows]) * classes + labels, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:classes]
    is_one_to_one = all(len(set(side)) == classes for side in np.divmod(pairs[commonest], classes))
    errors, outside_largest = len(rows) - counts[commonest].sum(), len(rows) - np.bincount(labels).max()
    return is_one_to_one and bool(errors <= 0.02 * outside_largest)


def _is_same_quantity(values: Values, target: Values, rows: np.ndarray) -> bool:
    """Whether the column equals the target, or is monotonic in it under a name that contains the target's."""
    if values.kind != "number":
        return False
    x, y = values.array[rows], target.array[rows]
    if np.allclose(x, y, rtol=1e-6, atol=0):
        return True
    if not set(_words(target.column.name).split()) <= set(_words(values.column.name).split()):
        return False
    steps = np.diff(x[np.lexsort((x, y))])
    return bool((steps >= 0).all() and (steps > 0).sum() >= len(np.unique(y)) / 2)
