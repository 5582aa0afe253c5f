import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cellchoir as cc


def run_associate(values, is_case, **options):
    samples = pd.DataFrame({"group": np.where(is_case, "case", "control")}).rename(index=str)
    return cc.associate(pd.DataFrame(values, samples.index), "group", metadata=samples, **options)


def test_limits_are_the_shifts_at_which_the_rank_sum_test_starts_to_reject():
    values, is_case = np.random.default_rng(0).lognormal(size=(25, 1)), np.arange(25) < 10
    cases, controls = values[is_case, 0], values[~is_case, 0]
    row = run_associate(values, is_case, table="coefficients").iloc[0]
    assert row["estimate"] == pytest.approx(np.median(cases[:, None] - controls))
    assert row["p_value"] == pytest.approx(stats.ranksums(cases, controls).pvalue)
    for limit, step in ((row["lower"], -1e-9), (row["upper"], 1e-9)):
        outside, inside = (stats.ranksums(cases - limit - offset, controls).pvalue for offset in (step, -step))
        assert outside < 0.05 <= inside


def test_intervals_agree_with_the_association_on_tied_values():
    is_case = np.arange(30) < 15
    values = np.random.default_rng(1).poisson(0.5 + 0.7 * is_case[:, None], (30, 100))
    values[:, 50:] *= -1
    tests, coefficients = (run_associate(values, is_case, table=table) for table in ("associations", "coefficients"))
    assert (tests["p_value"] < 0.05).equals((coefficients["lower"] > 0) | (coefficients["upper"] < 0))
    assert (tests["high_in"] == "case")[tests["p_value"] < 0.05].equals(
        (coefficients["lower"] > 0)[tests["p_value"] < 0.05]
    )


@pytest.mark.parametrize(
    ("group_size", "options", "expected"),
    [(8, {}, "kruskal-wallis"), (7, {}, "linear model"), (8, {"formula": "group"}, "linear model")],
)
def test_small_groups_and_formulas_get_the_linear_model(group_size, options, expected):
    is_case = np.arange(2 * group_size) < group_size
    values = np.random.default_rng(2).normal(size=(len(is_case), 1)) + 10 * is_case[:, None]
    test = run_associate(values, is_case, **options).iloc[0]
    assert (test["test"], test["high_in"]) == (expected, "case")
    assert test["p_value"] < 0.001
