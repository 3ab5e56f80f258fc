"""The sections on augmentation and on techniques run, and their trials differ as they say."""

import json
from dataclasses import replace

import pytest

from bench.__main__ import main
from bench.sections.techniques import COMPARISONS


def tables_of(section, folder, *flags):
    assert main([section, "--steps=1", f"--results={folder}", *flags]) == 0
    return json.loads((folder / f"{section}.json").read_text())["tables"]


def test_the_cost_of_augmentation(tmp_path):
    (table,) = tables_of("augment", tmp_path, "--workloads=mlp", "--devices=numpy", "--peers")
    assert ["Added" in row for row in table["rows"]] == [False, True, True, True]


@pytest.mark.slow
def test_rotation_and_filters_agree_with_the_peer_that_they_race(tmp_path):
    _, table = tables_of("augment", tmp_path, "--workloads=mlp", "--devices=cpu")
    assert {row["Call"] for row in table["rows"]} == {"Rotate", "3x3 filter", "9x9 filter"}


@pytest.mark.parametrize("title", COMPARISONS)
def test_each_trial_trains_in_its_own_way(title):
    def loss(trial):
        small = replace(trial, samples=200, epochs=min(trial.epochs // 10, 3), width=16)
        small = replace(small, pretraining_epochs=min(trial.pretraining_epochs, 1))
        return small.scores(0, "numpy")["test"]["loss"]

    assert len(set(map(loss, COMPARISONS[title].values()))) == len(COMPARISONS[title])


@pytest.mark.slow
def test_the_tables_of_techniques(tmp_path):
    *tables, grid = tables_of("techniques", tmp_path, "--devices=cpu")
    assert [len(table["rows"]) for table in tables] == list(map(len, COMPARISONS.values()))
    assert "±" in grid["rows"][0]["0 hidden"]
