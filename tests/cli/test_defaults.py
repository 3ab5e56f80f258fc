"""The default settings, beside scikit-learn's on the same split."""

import numpy as np
import pytest

import dlcore as dl
from bench.sections.tables import MARGIN, TABLES, contest
from dlcore.workflow import recipes
from tests.tools import require_module


@pytest.fixture(autouse=True)
def _seed_restored():
    yield
    dl.manual_seed(0)


# One flower in two splits is nearly the whole margin, so iris takes more.
@pytest.mark.parametrize(
    ("name", "splits"), [("iris", 10), ("wine", 3), ("breast_cancer", 2), ("diabetes", 2)]
)
def test_small_tables_score_about_as_well_as_scikit_learn(name, splits):
    require_module("sklearn")
    ours, linear, mlp, *_ = np.mean([contest(TABLES[name](), seed, "cpu") for seed in range(splits)], 0)
    assert ours >= max(linear, mlp) - MARGIN


@pytest.mark.parametrize("kind", sorted({kind for _, kind in recipes.RECIPES}))
def test_a_hundred_times_the_data_never_gets_fewer_steps(kind):
    def steps(samples):
        recipe = recipes.choose("mlp", kind, samples)
        return recipe.epochs * -(-samples // recipe.batch_size)

    assert all(0 < steps(10**power) <= steps(10 ** (power + 2)) for power in range(6))
