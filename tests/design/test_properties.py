from contextlib import suppress

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from cellchoir.design.associations import analyze_associations
from cellchoir.design.baselines import compute_baselines
from cellchoir.design.composition import analyze_composition
from cellchoir.design.contrasts import analyze_contrasts
from cellchoir.design.options import DesignOptions
from cellchoir.design.specification import Design
from cellchoir.design.summary import describe_associations, describe_contrasts
from cellchoir.errors import InputError

OPTIONS = [
    {"covariate": "group"},
    {"covariate": "dose", "adjust": "group"},
    {"covariate": "sex", "adjust": "batch"},
    {"ordinal": "group=a,b,c"},
    {"formula": "group * sex"},
    {"formula": "sex * dose"},
    {"formula": "group:dose"},
    {"formula": "sex * bs(time, df=3)"},
    {"survival": "time,event", "adjust": "sex"},
]


def draw_small_study(rng):
    """Few samples, with gaps in the metadata, and responses that are constant, tied, exact or heavy-tailed."""
    count = rng.integers(4, 30)
    columns = {"group": [*"abc"], "sex": [*"FM"], "batch": [1, 2, 3], "dose": [0, 1, 5, 80], "event": [0, 1, 1]}
    samples = pd.DataFrame({name: rng.choice(levels, count) for name, levels in columns.items()})
    samples["time"] = rng.integers(1, 20, count)
    samples = samples.mask(rng.random(samples.shape) < rng.choice([0, 0.15]))
    samples["donor"], samples["study"] = rng.integers(rng.integers(1, 40), size=count), rng.choice([*"xy"], count)
    exact = [np.ones(count), np.arange(count) == 0, samples["sex"] == "F", samples["donor"]]
    values = np.column_stack([*exact, rng.poisson(0.5, count), rng.lognormal(0, 2, count)])
    return pd.DataFrame(values.astype(float)).rename(index=str, columns=str), samples.rename(index=str)


def assert_valid(tables):
    tests = tables.associations.query("test != 'not tested'")
    for table in (tests, tables.coefficients, tables.screen):
        assert table["p_value"].between(0, 1).all()
    coefficients = tables.coefficients
    assert (coefficients["p_value"] < 0.05).equals((coefficients["lower"] > 0) | (coefficients["upper"] < 0))
    assert (tests.loc[tests.iloc[:, int("signature" in tests)] == "constant", "p_value"] > 0.99).all()


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_degenerate_studies_give_valid_tests_or_an_input_error(seed):
    rng = np.random.default_rng(seed)
    values, samples = draw_small_study(rng)
    options, study = DesignOptions(**rng.choice(OPTIONS)), rng.choice([None, "study"])
    with suppress(InputError):
        design = Design.from_samples(samples, options, study=study)
        compute_baselines({"values": values}, design)
        scores = values.rename(columns={"0": "constant"})
        contrasts = analyze_contrasts(scores, design, samples["study"], standardize=True)
        assert_valid(contrasts)
        describe_contrasts(contrasts.associations, "Scores")
        assert_valid(associations := analyze_associations(scores, design))
        describe_associations(associations.associations, "scores")
        assert_valid(analyze_composition(values, design))
