"""A rank that fails ends the job with the cause, and the run goes on with any number of ranks."""

import subprocess
import sys

import pytest

from tests.ranks import scenes
from tests.ranks.launching import ROOT, environment, launch, play, results
from tests.ranks.test_results import assert_same_outcome


@pytest.mark.parametrize(
    ("fault", "cause", "saved_step", "before", "after"),
    [
        ("raise", "ZeroDivisionError: division by zero", 5, 2, 3),
        ("kill", "Killed", 4, 2, 1),
        ("exit", "rank 2 stopped: SystemExit", 5, 3, 2),
        ("terminate", "rank 1 stopped: SystemExit: 143", 6, 2, 2),
        ("raise", "ZeroDivisionError: division by zero", 5, 1, 2),
    ],
)
def test_a_fault_ends_the_job_and_the_run_resumes(
    fault, cause, saved_step, before, after, tmp_path, monkeypatch
):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")
    job = play(before, tmp_path, "resumable", FAULT=fault)
    assert job.returncode != 0 and cause in job.stdout + job.stderr
    assert job.stderr.count("epoch 1/3") == 1

    resumed = play(after, tmp_path, "resumable")
    assert resumed.stderr.count(f"after step {saved_step}\n") == 1, resumed.stderr
    found = results(1, tmp_path, "resumable")[0]["resumable"]
    assert_same_outcome(found, scenes.resumable(tmp_path / "alone"))


def test_a_call_that_only_one_rank_makes_is_an_error_and_no_hang(tmp_path):
    job = play(2, tmp_path, "evaluation_on_the_first_rank")
    assert job.returncode != 0 and "every rank must make the same calls" in job.stderr


def test_an_error_before_training_is_shown_once(tmp_path):
    job = launch(3, "-c", "import dlcore; dlcore.zeros(1); dlcore.nn.Linear(-1, 1)")
    assert job.returncode != 0 and job.stderr.count("Linear: expected in_features") == 1


def test_without_the_extra_no_rank_trains():
    script = "import sys; sys.modules['mpi4py'] = None; import dlcore; dlcore.zeros(1); print('trained')"
    job = launch(2, "-c", script)
    assert job.returncode != 0 and 'pip install ".[mpi]"' in job.stderr and "trained" not in job.stdout


def test_a_launcher_of_another_mpi_is_refused():
    """Its ranks would each believe that they are alone."""
    variables = environment(OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="4")
    job = subprocess.run(
        [sys.executable, "-c", "import dlcore; dlcore.zeros(1)"],
        cwd=ROOT,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert job.returncode != 0 and "the launcher started 4 ranks, but mpi4py sees 1" in job.stderr


def test_ranks_can_be_asked_to_work_apart():
    job = launch(2, "-c", "import dlcore; print(dlcore.ranks.count(), end='')", DLCORE_RANKS="off")
    assert job.stdout == "11"


def test_a_hand_written_loop_says_once_that_it_is_not_shared():
    loop = "o = dl.optim.SGD(dl.nn.Linear(1, 1).parameters()); o.step(); o.step()"
    job = launch(2, "-c", f"import dlcore as dl; {loop}")
    assert job.returncode == 0 and job.stderr.count("a hand-written loop is not shared") == 1
