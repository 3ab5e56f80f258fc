"""IDs and copies as real files have them: untidy, several at once, sorted, or oversampled."""

import numpy as np
import pytest

from dlcore import workflow
from dlcore.data import read_table
from dlcore.errors import FileError
from tests.cli.files import write_rows

pytestmark = pytest.mark.filterwarnings("ignore::dlcore.data.DataWarning")
PATIENTS = np.repeat(np.arange(100), 6)


def patients_table(path, ids, labels=None):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=100)[PATIENTS] if labels is None else labels
    rows = zip(*ids.values(), rng.normal(size=len(PATIENTS)).round(3), labels, strict=True)
    write_rows(path, [*ids, "x", "y"], rows)
    return path


def assert_apart(table, members):
    kept, held = ({members[int(name.split()[-1]) - 2] for name in part.names} for part in table.split(0.2))
    assert not kept & held


@pytest.mark.parametrize("name", ["pid", "patient_nbr", "case_no", "PTID"])
def test_a_numeric_id_in_a_file_sorted_by_class(name, tmp_path):
    table = read_table(patients_table(tmp_path / "t.csv", {name: PATIENTS}, PATIENTS // 50), "y")
    assert list(table.columns()) == ["x"]
    assert_apart(table, PATIENTS)


def test_of_two_ids_the_one_that_decides_the_target_is_kept_to(tmp_path):
    ids = {"doctor_id": np.random.default_rng(1).integers(30, size=len(PATIENTS)), "patient_id": PATIENTS}
    assert_apart(read_table(patients_table(tmp_path / "t.csv", ids), "y"), PATIENTS)


@pytest.mark.parametrize("spellings", [("{}", "{}.0"), ("P{}", "p{}")])
def test_spellings_of_one_id(spellings, tmp_path):
    ids = {"who": [spellings[row % 2].format(patient) for row, patient in enumerate(PATIENTS)]}
    assert_apart(read_table(patients_table(tmp_path / "t.csv", ids), "y", group="who"), PATIENTS)


def test_a_group_from_merged_cells_is_refused(tmp_path):
    ids = {"who": ["" if row % 6 else patient for row, patient in enumerate(PATIENTS)]}
    with pytest.raises(FileError, match="empty in 500 of 600 rows"):
        read_table(patients_table(tmp_path / "t.csv", ids), "y", group="who")


def test_an_oversampled_class_among_few_categories(tmp_path):
    rng = np.random.default_rng(0)
    answers, is_rare = rng.integers(2, size=(800, 12)), rng.random(800) < 0.1
    rows = np.repeat(np.arange(800), np.where(is_rare, 9, 1))
    write_rows(tmp_path / "t.csv", [*"abcdefghijkl", "y"], np.column_stack([answers, is_rare])[rows])
    assert_apart(read_table(tmp_path / "t.csv", "y"), rows)


def test_scores_count_groups_and_find_the_training_rows_of_a_file_that_has_grown(tmp_path):
    path = patients_table(tmp_path / "t.csv", {"patient_id": PATIENTS})
    scores = workflow.train(
        data=path, target="y", epochs=1, weight_decay=0, device="numpy", out=tmp_path / "run"
    )
    assert scores["groups"] == 20 and "only 20 groups" in scores["verdict"]
    path.write_text(path.read_text() + "".join(f"{n},{n / 7},{n % 2}\n" for n in range(100, 130)))
    assert workflow.SavedRun(tmp_path / "run").score(path).scores["seen_in_training"] >= 480
