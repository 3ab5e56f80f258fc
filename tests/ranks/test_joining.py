"""A rank joins its job at first use, whatever the other ranks and its own children do before that."""

import sys

import pytest

from tests.ranks.launching import launch

START = "import os, subprocess, sys, time, dlcore as dl\nme = int(os.environ['PMI_RANK'])\n"
SUM = "sys.stdout.write(f'sum {sum(dl.ranks.all_gather(me + 1))};')\n"


def test_import_waits_for_nobody_and_a_late_rank_joins(tmp_path):
    signal = tmp_path / "imported"
    script = f"""
import os, time
while os.environ['PMI_RANK'] == '1' and not os.path.exists({str(signal)!r}):
    time.sleep(0.01)
{START}
assert 'mpi4py' not in sys.modules
open({str(signal)!r}, 'w').close()
{SUM}"""
    job = launch(2, "-c", script)
    assert (job.returncode, job.stdout) == (0, "sum 3;sum 3;"), job.stderr


@pytest.mark.parametrize(
    ("before", "rank", "ending", "cause"),
    [
        ("", 1, "1 / 0", "ZeroDivisionError"),
        ("", 0, "sys.exit()", "rank 0 has ended"),
        ("from mpi4py import MPI\n", 1, "1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_rank_that_ends_before_its_first_use_ends_the_job(before, rank, ending, cause):
    job = launch(2, "-c", f"{before}{START}if me == {rank}: {ending}\n{SUM}")
    assert job.returncode != 0 and cause in job.stderr


def test_a_rank_may_never_use_dlcore():
    job = launch(2, "-c", f"{START}if me == 0: print(dl.ones(2).sum().item())")
    assert (job.returncode, job.stdout, job.stderr) == (0, "2.0\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads the parent's memory maps")
def test_children_started_before_the_first_use_are_not_ranks(tmp_path):
    (tmp_path / "script.py").write_text(f"""{START}
import multiprocessing
def child():
    assert dl.ranks.count() == 1
if __name__ == "__main__":
    if me == 0:
        for method in ("fork", "spawn"):
            process = multiprocessing.get_context(method).Process(target=child)
            process.start(), process.join()
            assert process.exitcode == 0
        subprocess.check_call([sys.executable, "-c", "import dlcore; assert dlcore.ranks.count() == 1"])
    {SUM}""")
    job = launch(2, tmp_path / "script.py")
    assert (job.returncode, job.stdout) == (0, "sum 3;sum 3;"), job.stderr
    assert job.stderr.count("this process works alone") == 1


def test_the_child_of_a_wrapper_is_the_rank():
    wrapper = "import subprocess, sys; subprocess.call([sys.executable, *sys.argv[1:]], close_fds=False)"
    job = launch(2, "-c", wrapper, "-c", START + SUM)
    assert (job.returncode, job.stdout) == (0, "sum 3;sum 3;"), job.stderr
