"""The command under `mpiexec`."""

import json
from pathlib import Path

import pytest

from tests.cli.files import write_houses
from tests.ranks.launching import launch

TRAIN = "train", "--data", "houses.csv", "--target", "price", "--epochs", "2"


@pytest.fixture
def on_two_ranks(tmp_path):
    write_houses(tmp_path / "houses.csv", 70)  # Enough rows for the first rank to search for a decay alone.
    return lambda *arguments: launch(2, "-m", "dlcore", *arguments, cwd=tmp_path)


def test_two_ranks_make_one_run_with_the_result_of_one_process(on_two_ranks, result):
    job = on_two_ranks(*TRAIN, "--json")
    assert job.returncode == 0, job.stderr
    trained, lines = json.loads(job.stdout), job.stderr.splitlines()
    assert list(Path("runs").iterdir()) == [Path(trained["run_dir"])]
    assert len(lines) == len(set(lines)) and "on 2 ranks" in job.stderr
    assert trained["rmse"] == pytest.approx(result(*TRAIN)["rmse"], rel=1e-4)
    # A second writer would be refused the file.
    job = on_two_ranks("predict", trained["run_dir"], "houses.csv", "--csv", "answers.csv")
    assert (job.returncode, job.stdout, job.stderr) == (0, "wrote 70 predictions to answers.csv\n", "")


def test_a_mistake_on_the_second_rank_alone_gives_one_message(on_two_ranks, tmp_path):
    (tmp_path / "net.py").write_text(
        "import dlcore as dl\ndef build():\n    assert dl.ranks.is_first()\n    return dl.nn.Linear(5, 1)\n"
    )
    job = on_two_ranks(*TRAIN, "net.py:build")
    assert job.returncode != 0 and "Traceback" not in job.stderr
    assert job.stderr.count("net.py, line 3: AssertionError") == 1
    assert not list(tmp_path.glob("runs/*"))
