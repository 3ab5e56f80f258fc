"""Tables as people save them give the clean file's data, or a message with the cause."""

import csv
import gzip
import io
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlcore as dl
from dlcore.data import DataWarning, read_table, sniffing
from dlcore.errors import Error, FileError
from tests.data.files import write_table

HEADER = ["Floor area", "rooms", "town", "sold"]
ROWS = [
    [
        f"{1000.25 + 37.5 * (7 * n % 24)}",
        str(1 + n % 4),
        ["Aix", "Köln", "St. Ives, UK"][n % 3],
        ["no", "yes"][n % 2],
    ]
    for n in range(24)
]


def text(rows=ROWS, header=HEADER, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return buffer.getvalue()


def with_area(spell):
    return [[spell(float(area)), *rest] for area, *rest in ROWS]


def changed(row, column, cell):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = cell
    return rows


def read(tmp_path, content, target="sold", **options):
    return read_table(write_table(tmp_path / "table.csv", content), target, **options)


SAVED_AS = {
    "byte-order mark": "\ufeff" + text(),
    "CRLF": text(lineterminator="\r\n"),
    "CR": text(lineterminator="\r"),
    "no last line end": text().rstrip(),
    "tabs": text(delimiter="\t"),
    "bars": text(delimiter="|"),
    "semicolons": text(delimiter=";"),
    "decimal commas": text(with_area(lambda x: str(x).replace(".", ",")), delimiter=";"),
    "quoted decimal commas": text(with_area(lambda x: str(x).replace(".", ","))),
    "German thousands": text(with_area(lambda x: f"{x:,}".translate({44: 46, 46: 44})), delimiter=";"),
    "English thousands and dollars": text(with_area(lambda x: f"${x:,}")),
    "exponents": text(with_area(lambda x: f"{x:.6E}")),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "empty rows": "\n" + text().replace("yes\n", "yes\n\n,,,\n"),
    "a title": "Sales in spring\n\n" + text(),
    "a title in cells": "Sales in spring,,,\nMade on 2024-03-01,,,\n,,,\n" + text(),
    "a spreadsheet's hint": "sep=;\n" + text(delimiter=";"),
    "a separator after each row": text().replace("\n", ",\n"),
    "spaces round cells": text([[f" {cell} " for cell in row] for row in ROWS], [f" {h} " for h in HEADER]),
    "a separate accent": text().replace("ö", "o\u0308", 1),
    "other names": text(header=["FLOOR_AREA", "Rooms", "Town", "Sold"]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_it_was_saved_gives_the_clean_files_data(tmp_path, name):
    clean = read(tmp_path, text())
    assert clean[1][0].tolist() == [1262.75, 2, 0, 1, 0] and clean.classes == ["no", "yes"]
    for found in (read(tmp_path, SAVED_AS[name]), read(tmp_path, SAVED_AS[name], None, like=clean)):
        assert found.classes == clean.classes
        for actual, expected in zip(found.arrays(), clean.arrays(), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (text() + "Total,99,,\n", "a total"),
        (text() + "Source: the land registry\n", "a remark"),
        (text(ROWS[:9]) + text(ROWS[9:]), "a repeated header"),
    ],
)
def test_a_line_that_is_no_data_is_left_out_aloud(tmp_path, content, reason):
    with pytest.warns(DataWarning, match=rf"Left out line \d+ .* as {reason}"):
        assert len(read(tmp_path, content)) == len(ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text(with_area(lambda x: f"{int(x):,}")), "'1,000' on line 2 is ambiguous"),
        (text(changed(3, 0, "12,5")), "writes numbers in two ways"),
        (text(with_area(lambda x: f"0{int(x) % 9 + 1}/02/2024")), "day first or month first"),
        (text(changed(3, 0, "inf")), "'inf' on line 5"),
        (text() + "1,2,3,4,5\n", "line 26 has 5 cells, but line 1 has 4"),
        (text() + '1,2,"Aix,no\n', "starts on line 26 does not end"),
        (text(header=["a", "a", "town", "sold"]), "2 columns called 'a'"),
        (text(header=["a", "b", "c", "d"]), "no column 'sold': it has 'a', 'b', 'c', 'd'"),
        (text([]), "no rows below its header"),
        ("", "it is empty"),
    ],
)
def test_what_cannot_be_read_in_just_one_way_is_refused(tmp_path, content, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path, content)


def test_a_name_that_looks_like_a_pattern_means_that_file_alone(tmp_path):
    write_table(tmp_path / "t1.csv", text())
    (tmp_path / "t[1].csv").write_bytes(gzip.compress(text(ROWS[:6]).encode()))
    assert len(read_table(tmp_path / "t[1].csv", "sold")) == 6


def test_one_stray_word_leaves_a_column_numeric(tmp_path):
    with pytest.warns(DataWarning, match="'unknown' on line 5"):
        x, _ = read(tmp_path, text(changed(3, 0, "unknown"))).arrays()
    assert x.shape == (24, 5) and x[3, 0] == np.median(np.delete(x[:, 0], 3))


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("id", lambda n: 1000 + 7 * n),
        ("CustomerID", lambda n: n * 13 % 24),
        ("", lambda n: n),
        ("ticket", lambda n: f"T-{n}"),
    ],
)
def test_an_id_is_not_learned_from_unless_asked_for(tmp_path, name, spell):
    content = text([[spell(n), *row] for n, row in enumerate(ROWS)], [name, *HEADER])
    with pytest.warns(DataWarning, match="Ignored the column"):
        assert read(tmp_path, content)[0][0].shape == (5,)
    assert len(read(tmp_path, content, columns=[0, "rooms"]).preparation.columns) == 2


@pytest.mark.parametrize("spelling", ["AIX", "Aix.", "\uff21ix"])
def test_categories_that_differ_only_in_spelling_are_pointed_out(tmp_path, spelling):
    with pytest.warns(DataWarning, match="differ only in spelling"):
        read(tmp_path, text(changed(0, 2, spelling)))


def test_a_row_with_no_target_is_dropped_and_counted(tmp_path):
    with pytest.warns(DataWarning, match="Dropped 1 row with a missing target.*line 4"):
        assert len(read(tmp_path, text(changed(2, 3, "")))) == 23


def test_a_new_category_is_other_and_a_new_class_is_refused(tmp_path):
    train = read(tmp_path, text())
    with pytest.warns(DataWarning, match="count as 'other': 'Oslo'"):
        assert read(tmp_path, text(changed(0, 2, "Oslo")), like=train)[0][0][2:].tolist() == [0, 0, 0]
    with pytest.raises(FileError, match="the class 'maybe', which the training data lacks"):
        read(tmp_path, text(changed(0, 3, "maybe")), like=train)


def test_unix_times_keep_their_seconds(tmp_path):
    seconds = [n * 5 % 12 for n in range(24)]
    x, _ = read(
        tmp_path, text([[1_700_000_000 + s, *row[1:]] for s, row in zip(seconds, ROWS, strict=True)])
    ).arrays()
    assert (x[:, 0] - x[0, 0]).tolist() == seconds


def test_columns_are_matched_by_name(tmp_path):
    train = read(tmp_path, text())
    shuffled = text([["x", *row[2::-1]] for row in ROWS], ["extra", *HEADER[2::-1]])
    inputs = dl.data.read_inputs([write_table(tmp_path / "new.csv", shuffled)], like=train)
    np.testing.assert_array_equal(inputs.arrays()[0], train.arrays()[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a," * sniffing.MAX_COLUMNS + "sold\n", "more columns than the limit"),
        ("a,sold\n" + "1" * (sniffing.LONGEST_LINE + 1), "longer than the limit"),
    ],
    ids=["columns", "line"],
)
def test_limits(tmp_path, content, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path, content)


PIECES = [
    *',;\t"\n\r #-.(%$',
    "sold",
    "yes",
    "1",
    "2.5",
    "3,5",
    "1e400",
    "nan",
    "01/02/2024",
    "Total",
    "é",
    "\0",
]


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 150), st.integers(0, 12), st.sampled_from(PIECES)), min_size=1, max_size=6
    )
)
def test_any_damage_gives_finite_data_or_a_message(tmp_path, edits):
    content = text(ROWS[:5])
    for start, length, piece in edits:
        content = content[:start] + piece + content[start + length :]
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        try:
            x, y = read(tmp_path, content).arrays()
        except Error as error:
            assert "table.csv" in str(error)
        else:
            assert len(x) == len(y) > 0 and np.isfinite(x).all() and np.isfinite(y).all()
