"""Every ordinary way of saving a table gives the same numbers, in training and at prediction."""

import csv
import gzip
import io
import os
import subprocess
import sys
import zipfile
from datetime import date, datetime, timedelta

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dlcore.data import Preparation, load, read_inputs, read_table
from dlcore.errors import FileError, MissingExtraError
from tests.tools import require_module

pytestmark = pytest.mark.filterwarnings("ignore::dlcore.data.DataWarning")


def write_text(path, rows, delimiter=",", encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **dialect).writerows(rows)
    path.write_bytes(text.getvalue().encode(encoding))
    return path


def write_xlsx(path, rows):
    book = require_module("openpyxl").Workbook()
    for row in rows:
        book.active.append([None if cell == "" else cell for cell in row])
    book.save(path)
    return path


def write_parquet(path, rows):
    """DuckDB gives each column the type of its values."""
    header, *body = rows
    columns = [[None if cell == "" else cell for cell in column] for column in zip(*body, strict=True)]
    selected = ", ".join(f'unnest(?) as "{name}"' for name in header)
    with duckdb.connect() as db:
        db.sql(f"select {selected}", params=columns).write_parquet(str(path))
    return path


def houses(towns):
    rows = [[1.234 + n % 7, towns[n % len(towns)], date(2024, 1, 1 + n), "ab"[n % 2]] for n in range(27)]
    return [["area", "town", "day", "sold"], *rows]


def column(tmp_path, cells, name="x", **options):
    """The preparation of a column of these cells, and its first input."""
    rows = [[name, "y"], *([cell, n] for n, cell in enumerate(cells))]
    table = read_table(write_text(tmp_path / "t.csv", rows), "y", task="regress", **options)
    return table.preparation.columns[0], table.columns()[name].tolist()


def assert_same(found, expected):
    assert found.classes == expected.classes
    assert [c.categories for c in found.preparation.columns] == [
        c.categories for c in expected.preparation.columns
    ]
    np.testing.assert_array_equal(found.arrays()[0], expected.arrays()[0])


WESTERN, CHINESE = ["Köln", "Orléans", "São Paulo"], ["北京", "上海", "广州"]


@pytest.mark.parametrize(
    ("towns", "encoding"),
    [
        *((WESTERN, "cp1252"), (CHINESE, "gbk"), (WESTERN, "utf-16"), (CHINESE, "utf-16")),
        *((["Москва", "Казань", "Самара"], "cp1251"), (["とうきょう", "大阪", "カメラ"], "cp932")),
    ],
)
def test_the_encoding_is_detected(tmp_path, towns, encoding):
    clean = read_table(write_text(tmp_path / "clean.csv", houses(towns)), "sold")
    assert set(clean.preparation.columns[1].categories) == set(towns)
    assert_same(read_table(write_text(tmp_path / "t.csv", houses(towns), encoding=encoding), "sold"), clean)


def test_an_encoding_that_is_given_is_used_and_travels(tmp_path):
    rows = houses(["Łódź", "Plzeň", "Győr"])
    table = read_table(write_text(tmp_path / "t.csv", rows, encoding="cp1250"), "sold", encoding="cp1250")
    assert table.preparation.columns[1].categories == ("Győr", "Plzeň", "Łódź")
    for encoding in ("cp1250", "utf-8"):
        new = read_inputs(write_text(tmp_path / "new.csv", rows[:2], encoding=encoding), like=table)
        np.testing.assert_array_equal(new[0], table[0][0])
    for name in ("ascii", "no-such"):
        with pytest.raises(FileError, match=f"cannot be decoded as '{name}'"):
            read_table(tmp_path / "t.csv", "sold", encoding=name)


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from([*WESTERN, *CHINESE, "½", "£5", "°C", "😀", "→", "“x”", "да"]), min_size=1, max_size=3
    )
)
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, words):
    towns = [f"a{word}" for word in words]
    table = read_table(write_text(tmp_path / "t.csv", houses(towns)), "sold", columns=["town"])
    assert set(table.preparation.columns[0].categories) == set(towns)


@pytest.mark.parametrize(("name", "write"), [("t.xlsx", write_xlsx), ("t[1].parquet", write_parquet)])
def test_a_spreadsheet_or_parquet_gives_the_csvs_data(tmp_path, name, write):
    require_module("python_calamine")
    clean = read_table(write_text(tmp_path / "clean.csv", houses(WESTERN)), "sold")
    found, _ = load(write(tmp_path / name, houses(WESTERN)), target="sold")
    assert_same(found, clean)
    assert found.names[0].endswith("line 2")


@pytest.mark.parametrize(("name", "write"), [("new.xlsx", write_xlsx), ("new.parquet", write_parquet)])
def test_a_typed_number_is_not_read_in_the_training_files_format(tmp_path, name, write):
    require_module("python_calamine")
    table = read_table(write_text(tmp_path / "t.csv", [["x", "y"], ["1.200", "a"], ["0,5", "b"]], ";"), "y")
    assert read_inputs(write(tmp_path / name, [["x"], [1.234]]), like=table)[0] == np.float32(1.234)


def test_the_sheet_that_has_the_target_is_read(tmp_path):
    require_module("python_calamine")
    book = require_module("openpyxl").load_workbook(write_xlsx(tmp_path / "t.xlsx", houses(WESTERN)))
    book.create_sheet("About", 0).append(["Sales in January"])
    book.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx", "sold")
    assert len(table) == 27 and table.notes[0].startswith("Read only the sheet 'Sheet'")


def test_full_width_digits(tmp_path):
    assert column(tmp_path, ["\uff11\uff12\uff0e\uff15", "3"])[1] == [12.5, 3]


def test_a_spreadsheet_names_its_extra_and_its_limit(tmp_path, monkeypatch):
    require_module("python_calamine")
    write_xlsx(tmp_path / "t.xlsx", [["a", "y"], [1, 2]])
    with zipfile.ZipFile(tmp_path / "t.xlsx") as small, zipfile.ZipFile(tmp_path / "far.xlsx", "w") as far:
        for name in small.namelist():
            far.writestr(name, small.read(name).replace(b'r="B2"', b'r="XFD1048576"'))
    with pytest.raises(FileError, match="1,048,576 rows of 16,384 columns do not fit"):
        read_table(tmp_path / "far.xlsx", "y")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(MissingExtraError, match=r"\[excel\]"):
        read_table(tmp_path / "t.xlsx", "y")


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv"])
def test_a_damaged_file_is_named(tmp_path, name):
    require_module("python_calamine")
    (tmp_path / name).write_bytes(bytes(range(256)) * 4)
    with pytest.raises(FileError, match=f"cannot read the table .*{name}"):
        read_table(tmp_path / name, "y")


def test_spaces_may_stand_between_columns(tmp_path):
    rows = houses(WESTERN)
    lines = (
        " ".join(f'"{cell}"'.rjust(14) if " " in str(cell) else f"{cell!s:>20}" for cell in row)
        for row in rows
    )
    (tmp_path / "t.txt").write_text("\n".join(lines), "utf-8")
    assert_same(
        read_table(tmp_path / "t.txt", "sold"), read_table(write_text(tmp_path / "t.csv", rows), "sold")
    )


def test_rows_keep_their_lines_among_empty_ones_and_cells_of_several(tmp_path):
    (tmp_path / "t.csv").write_text('Title\n\nx,c,y\n1,"two\n\nlines",a\n\n# remark\n2,u,b\n,,\n3,u,a\n')
    table = read_table(tmp_path / "t.csv", "y")
    assert [name.split()[-1] for name in table.names] == ["4", "9", "11"]
    assert table.row(0) == {"x": "1", "c": "two lines"}


@pytest.mark.parametrize(
    ("cell", "value"), [("", ""), ("NA", ""), ("oops", ""), ("1_2", ""), ("$1,200.5", "1200.5")]
)
def test_an_odd_cell_far_below_plain_decimals_loses_no_row(tmp_path, cell, value):
    rows = [["x", "y"], *([cell if n == 250 else n + 0.5, n] for n in range(300)), ["Source: a survey"]]
    table = read_table(write_text(tmp_path / "t.csv", rows), "y")
    assert len(table) == 300 and [table.row(n)["x"] for n in (250, 251)] == [value, "251.5"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_reads_a_table_and_exits_cleanly(tmp_path):
    script = (
        "import os, signal, sys, dlcore\n"
        "read = lambda: dlcore.data.read_table(sys.argv[1], 'sold')\n"
        "read()\n"
        "if os.fork():\n"
        "    sys.exit(os.wait()[1] != 0)\n"
        "signal.alarm(60)\n"
        "read()\n"
    )
    subprocess.run(
        [sys.executable, "-c", script, write_text(tmp_path / "t.csv", houses(WESTERN))], check=True
    )


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_that_the_memory_cannot_hold_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr("dlcore.data.table_files.host_bytes_free", lambda: 80_000)
    (tmp_path / "t.csv").write_bytes(pack(b"x,y\n" + b"1,2\n" * 5000))
    with pytest.raises(FileError, match="more than 10,000 bytes, the limit"):
        read_table(tmp_path / "t.csv", "y")


@pytest.mark.parametrize("gap", [" ", "\n"])
def test_no_row_is_lost_between_the_buffers_of_a_large_file(tmp_path, gap):
    count = 20_000
    (tmp_path / "t.csv").write_text(
        "x,c,y\n" + "".join(f'{n},"a{gap}{"b" * 1001}",{n}\n' for n in range(count))
    )
    table = read_table(tmp_path / "t.csv", "y", columns=["x"])
    assert table.targets[:, 0].tolist() == list(range(count))
    assert table.names[-1].endswith(f"line {count + 1 if gap == ' ' else 2 * count}")


@pytest.mark.parametrize("target", [-1, "2"])
def test_an_all_text_table_with_no_header_keeps_its_first_row(tmp_path, target):
    rows = [["red" if n % 2 else "blue", "xyz"[n % 3], "yes" if n % 5 else "no"] for n in range(20)]
    table = read_table(write_text(tmp_path / "t.csv", rows), target)
    assert len(table) == 20 and len(read_inputs(write_text(tmp_path / "one.csv", rows[:1]), like=table)) == 1
    with pytest.raises(FileError, match="no header, so give a position"):
        read_table(tmp_path / "t.csv", "no")
    assert len(read_table(write_text(tmp_path / "t.csv", [["c", "l", "y"], *rows]), target)) == 20


def test_a_first_row_that_may_be_a_header_or_a_sample_is_refused(tmp_path):
    rows = [["red", "x"], ["blue", "y"], ["blue", "y"], ["green", "z"]]
    with pytest.raises(FileError, match=r"give the target by its name\. If not, add a header"):
        read_table(write_text(tmp_path / "t.csv", rows), -1)


@pytest.mark.parametrize("pattern", ["{} stars", "2020-0{}"])
def test_a_few_targets_with_a_unit_or_a_date_are_classes_as_written(tmp_path, pattern):
    path = write_text(
        tmp_path / "t.csv", [["x", "y"], *([n % 5, pattern.format(2 + n % 2)] for n in range(12))]
    )
    assert read_table(path, like=read_table(path, "y")).classes == [pattern.format(2), pattern.format(3)]


def test_the_targets_format_is_saved_too(tmp_path):
    rows = [["x", "y"], ["a", "1.200"], ["a", "3000,50"], ["b", "7"], ["b", "9"]]
    table = read_table(write_text(tmp_path / "t.csv", rows), "y")
    assert read_table(write_text(tmp_path / "new.csv", rows[:2]), like=table).targets.tolist() == [[1200]]


def test_a_last_row_that_is_rated_average_is_no_total(tmp_path):
    rows = [["rating", "x", "y"], *([["good", "average"][n % 2], n % 5, n * n] for n in range(12))]
    table = read_table(write_text(tmp_path / "t.csv", rows), "y")
    assert len(table) == 12 and len(read_inputs(write_text(tmp_path / "new.csv", rows[:3]), like=table)) == 2


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        *(
            (p, "2024-01-15")
            for p in ("%b %d %Y", "%B %d, %Y", "%Y年%m月%d日", "%Y%m%d", "%Y.%m.%d", "%d %b %y")
        ),
        *((p, "2024-01-01") for p in ("%Y-%m", "%b %Y", "%m/%Y", "%Y年%m月", "%Y-Q1")),
        *((p, "2024-01-15 13:05") for p in ("%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y-%m-%dT%H:%M:%SZ")),
    ],
)
def test_dates(tmp_path, pattern, expected):
    found, values = column(tmp_path, [datetime(2024 - n, 1, 15, 13, 5).strftime(pattern) for n in range(4)])
    assert (found.kind, values[0]) == ("date", np.datetime64(expected, "s").astype(int))


@pytest.mark.parametrize(
    "pattern", ["{} kg", "{}kg", "{}元", "{} m²", "{} °C", "USD {}", "{} years", "{} km/h"]
)
def test_numbers_with_a_unit(tmp_path, pattern):
    found, values = column(tmp_path, map(pattern.format, [12, 7.5, 120, 12]))
    assert (found.kind, values) == ("number", [12, 7.5, 120, 12])


@pytest.mark.parametrize(
    "cells", [["1st", "2nd", "3rd"], ["12 kg", "500 g", "3 lb"], ["900", "1.2k", "3k"], ["A1", "A2", "A3"]]
)
def test_cells_without_one_unit_are_no_numbers(tmp_path, cells):
    assert column(tmp_path, cells * 3)[0].kind == "category"


def test_another_unit_is_not_taken_for_the_trained_one(tmp_path):
    table = read_table(write_text(tmp_path / "t.csv", [["x", "y"], ["12 kg", "a"], ["15 kg", "b"]]), "y")
    assert read_inputs(write_text(tmp_path / "new.csv", [["x"], ["13"], ["14 KG"]]), like=table)[1] == 14
    with pytest.raises(FileError, match=r"expected numbers .* got '30 lb' on line 2"):
        read_inputs(write_text(tmp_path / "new.csv", [["x"], ["30 lb"], ["31 lb"]]), like=table)


@pytest.mark.parametrize(
    ("name", "cells", "options"),
    [
        ("x", ["10115"] * 200 + ["01067"], {}),
        ("ZIP code", ["10115", "80331"] * 3, {}),
        ("x", ["10115", "80331"] * 3, {"categories": ["x"]}),
    ],
)
def test_codes_are_categories(tmp_path, name, cells, options):
    assert set(column(tmp_path, cells, name, **options)[0].categories) == set(cells)


def test_a_code_is_known_after_a_spreadsheet_has_dropped_its_zero(tmp_path):
    table = read_table(
        write_text(tmp_path / "t.csv", [["x", "y"], *[["01067", "a"], ["80331", "b"]] * 2]), "y"
    )
    new = read_inputs(write_text(tmp_path / "new.csv", [["x"], ["1067"], ["80331.0"]]), like=table)
    assert new.arrays()[0].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("others", "is_class"),
    [(["EU", "AS"], True), (["EMEA", "APAC"], True), (["yes", "no"], False), (["1", "2"], False)],
)
def test_na_is_a_class_among_other_codes(tmp_path, others, is_class):
    rows = [["x", "y"], *([n % 4, [*others, "NA"][n % 3]] for n in range(12))]
    table = read_table(write_text(tmp_path / "t.csv", rows), "y")
    assert (len(table), "NA" in table.classes) == (12 if is_class else 8, is_class)
    assert len(read_table(write_text(tmp_path / "u.csv", rows[:1] + rows[2:4]), like=table)) == 1 + is_class


@pytest.mark.parametrize(
    ("trained", "new", "expected"),
    [
        (["1.200", "3000,50"], "1.200", "1200"),
        (["1,200", "3,000.50"], "1,200", "1200"),
        (["1.200", "3000,50"], "1500.25", "1500.25"),
        (["13/04/2024", "01/02/2024"], "02/04/2024", "2024-04-02"),
        (["04/13/2024", "01/02/2024"], "02/04/2024", "2024-02-04"),
    ],
)
def test_a_columns_format_is_saved(tmp_path, trained, new, expected):
    table = read_table(
        write_text(tmp_path / "t.csv", [["x", "y"], *zip(trained, "ab", strict=True)], ";"), "y"
    )
    saved = Preparation.from_json(table.preparation.to_json())
    assert read_inputs(write_text(tmp_path / "new.csv", [["x"], [new]]), like=saved).row(0) == {"x": expected}


def test_a_file_that_shows_another_format_is_read_in_that(tmp_path):
    rows = [["x", "z", "y"], ["1.200", "0,5", "a"], ["3,5", "1,5", "b"]]
    table = read_table(write_text(tmp_path / "t.csv", rows, ";"), "y")
    new = read_inputs(write_text(tmp_path / "new.csv", [["x", "z"], ["1.200", "0.5"]]), like=table)
    assert new.row(0) == {"x": "1.2", "z": "0.5"}


def _german(value):
    return f"{value:,}".removesuffix(".0").translate({44: 46, 46: 44})


NUMBERS = [
    str,
    _german,
    lambda x: f"{x:,}".removesuffix(".0"),
    lambda x: f"{_german(x)} kg",
    lambda x: f"${x:,}",
]
DATES = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%b %d %Y", "%Y%m%d"]
ENCODINGS = {"utf-8": CHINESE, "utf-8-sig": WESTERN, "utf-16": WESTERN, "cp1252": WESTERN, "gbk": CHINESE}
ROWS = 30


@settings(max_examples=120)
@given(st.data())
def test_any_subset_of_a_table_is_encoded_as_it_was_in_training(tmp_path, data):
    """The model learns from some columns. A new file has those and any others, in any order, and any rows."""
    require_module("python_calamine")
    kind = data.draw(st.sampled_from(["csv", "csv", "csv", "xlsx", "parquet"]))
    encoding, gap = data.draw(st.sampled_from(list(ENCODINGS))), ""
    spell, spell_date = float, lambda day: day
    if kind != "parquet" and (kind == "csv" or data.draw(st.booleans())):  # Cells of a sheet may be text too.
        spell, pattern = data.draw(st.sampled_from(NUMBERS)), data.draw(st.sampled_from(DATES))
        spell_date, gap = (
            lambda day: day.strftime(pattern),
            data.draw(st.sampled_from(["", "NA", "?", "unknown"])),
        )
    columns = {
        "price": [
            gap if n % 6 == 5 else spell([1200.0 + n, 3000.5 + n, 1.234, 7.0][n % 4]) for n in range(ROWS)
        ],
        "day": ["" if n == 7 else spell_date(date(2023, 12, 1) + timedelta(33 * n)) for n in range(ROWS)],
        "town": [[*ENCODINGS[encoding], "", "average", "12"][n % 6] for n in range(ROWS)],
        "postcode": [["01067", "80331", "10115"][n % 3] for n in range(ROWS)],
        "rooms": [n % 4 for n in range(ROWS)],
        "sold": ["yes" if n % 5 else "no" for n in range(ROWS)],
    }
    delimiter = data.draw(st.sampled_from(",;\t|"))
    quoting = data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))

    def saved(name, names, rows):
        table, path = (
            [names, *([columns[n][row] for n in names] for row in rows)],
            tmp_path / f"{name}.{kind}",
        )
        if kind == "csv":
            return write_text(path, table, delimiter, encoding, quoting=quoting)
        return (write_xlsx if kind == "xlsx" else write_parquet)(path, table)

    used = data.draw(st.lists(st.sampled_from(list(columns)[:-1]), min_size=1, unique=True))
    trained = read_table(saved("all", list(columns), range(ROWS)), "sold", columns=used)
    kinds = {"price": "number", "day": "date", "rooms": "number"}
    assert [c.kind for c in trained.preparation.columns] == [kinds.get(name, "category") for name in used]
    names = data.draw(st.permutations(sorted({*used, *data.draw(st.sets(st.sampled_from(list(columns))))})))
    rows = data.draw(st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=6))
    rows += [0] * (kind == "xlsx")  # A sheet has no trace of empty rows at its end.
    new = read_inputs(saved("part", names, rows), like=Preparation.from_json(trained.preparation.to_json()))
    np.testing.assert_array_equal(new.arrays()[0], trained.arrays()[0][rows])


def test_the_held_out_table_of_a_folder(tmp_path):
    rows = houses(WESTERN)
    write_text(tmp_path / "train.csv", rows)
    write_text(tmp_path / "sample_submission.csv", [["id", "sold"], [1, "a"]])
    for unlabelled in ([row[:3] for row in rows], [rows[0], *([*row[:3], ""] for row in rows[1:])]):
        write_text(tmp_path / "test.csv", unlabelled)
        train, test = load(tmp_path, target="sold")
        assert (len(train), test) == (27, None) and "test.csv, which has no targets" in train.notes[-1]
    write_text(tmp_path / "eval.csv", rows[:5])
    assert len(load(tmp_path, target="sold")[1]) == 4


def test_the_census_files_of_the_uci_repository(tmp_path):
    lines = [
        f"{20 + n % 9}, {['Private', 'State-gov', '?'][n % 3]}, {['<=50K', '>50K'][n % 2]}" for n in range(24)
    ]
    (tmp_path / "adult.data").write_text("\n".join(lines) + "\n\n")
    (tmp_path / "adult.test").write_text("|1x3 Cross validator\n" + ".\n".join(lines[:6]) + ".\n\n")
    train, test = load(tmp_path, target=-1)
    for found in (test, load(tmp_path / "adult.test", like=train)[0]):
        np.testing.assert_equal(found.arrays(), train.subset(range(6)).arrays())


def test_one_typing_error_never_settles_a_columns_format(tmp_path):
    with pytest.raises(FileError, match=r"ambiguous: '1\.200\.500' on line 32 alone"):
        column(tmp_path, [*(f"1.{n}" for n in range(300, 330)), "1.200.500"])


@pytest.mark.parametrize(("name", "write"), [("t.csv", write_text), ("t.parquet", write_parquet)])
def test_columns_may_be_named_by_years(tmp_path, name, write):
    write(tmp_path / name, [["2019", "2020", "2021"], *([n / 4, n % 5 / 2, n * n / 8] for n in range(12))])
    assert read_table(tmp_path / name, "2021").targets.ravel().tolist() == [n * n / 8 for n in range(12)]


def test_milliwatts_are_not_megawatts(tmp_path):
    found, _ = column(tmp_path, [f"{n % 3} {unit}" for n in range(12) for unit in ("mW", "MW")])
    assert found.kind == "category"


def test_ids_reach_the_answers_as_written_and_utf16_needs_no_mark(tmp_path):
    rows = [["id", "x", "y"], *([name, n / 4, n % 2] for n, name in enumerate(["NA", "null", *"abcdefghij"]))]
    write_text(tmp_path / "t.csv", rows, encoding="utf-16-le")
    data = read_table(tmp_path / "t.csv", "y", encoding="utf-16-le")
    assert read_inputs(tmp_path / "t.csv", like=data).ids["id"][:3].tolist() == ["NA", "null", "a"]


def test_a_picture_beside_a_table_leaves_it_a_table(tmp_path):
    write_text(tmp_path / "data.csv", [["a", "b", "y"], *([n / 4, n % 5 / 2, n % 2] for n in range(12))])
    Image.new("RGB", (4, 4)).save(tmp_path / "preview.png")
    assert [c.name for c in load(tmp_path, target="y", ignore=["a"])[0].preparation.columns] == ["b"]


def _trained_then_read(tmp_path, training, new, target="y", **options):
    (tmp_path / "train.csv").write_text(training)
    (tmp_path / "new.csv").write_text(new)
    return read_inputs(tmp_path / "new.csv", like=read_table(tmp_path / "train.csv", target, **options))


def test_a_file_saved_again_with_decimal_commas_is_not_read_as_thousands(tmp_path):
    training = "v,w,y\n" + "".join(f"{n * 100 + 0.5},{n % 4},{n % 3}\n" for n in range(20))
    with pytest.raises(FileError, match="'1,250' on line 2 is ambiguous"):
        _trained_then_read(tmp_path, training, "v;w\n1,250;3\n")


def test_percentages_never_mix_with_plain_numbers(tmp_path):
    with pytest.raises(FileError, match="'45%' on line 2 has a percent sign, unlike the training data"):
        _trained_then_read(tmp_path, "x,y\n" + "".join(f"{n * 2.5},{n % 3}\n" for n in range(20)), "x\n45%\n")
    with pytest.raises(FileError, match="has a percent sign, unlike other cells"):
        column(tmp_path, ["45", "50%", "30", "20%"])
    assert column(tmp_path, ["0", "250%", "0.5", "300%"])[1] == [0, 2.5, 0.5, 3]


def test_a_time_keeps_its_own_clock_whatever_its_zone(tmp_path):
    zoned, plain = ([f"2022-01-0{day} 00:00:00{zone}" for day in (1, 2, 3)] for zone in ("+01:00", ""))
    assert column(tmp_path, zoned)[1] == column(tmp_path, plain)[1]


def test_clock_times_are_no_codes(tmp_path):
    times = [100 * (n % 24) + n * 7 % 60 for n in range(50)]
    assert column(tmp_path, [f"{time:04}" for time in times])[1] == times


def test_a_headerless_file_may_lack_its_first_column_the_target(tmp_path):
    training = "".join(f"{n % 3},{n / 4},{n % 5 / 2},{n % 2}\n" for n in range(20))
    found = _trained_then_read(tmp_path, training, "1.25,0.5,7\n", 0, ignore=[-1])
    assert found.row(0) == {"column 2": "1.25", "column 3": "0.5"}


def test_an_unreadable_cell_gets_a_note_on_its_row(tmp_path):
    training = "x,y\n" + "".join(f"{n / 2} kg,{n % 3}\n" for n in range(20))
    assert list(_trained_then_read(tmp_path, training, "x\n3 kg\n12 lb\n4 kg\n").cautions()) == [1]
