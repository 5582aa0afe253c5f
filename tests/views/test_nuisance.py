from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cellchoir as cc
from cellchoir.views.nuisance import build_nuisance_design, encode_new_samples, remove_nuisance
from cellchoir.views.view_set import ViewSet


def build_view_set(rng, sample_count=24):
    table = pd.DataFrame(rng.normal(5, 1, (sample_count, 4))).add_prefix("s", axis="index").add_prefix("g")
    index = np.arange(sample_count)
    columns = {"pool": np.array(list("abcd"))[index % 4], "sex": np.where(index < 9, "f", "m"), "site": index % 2}
    samples = pd.DataFrame(columns | {"rin": rng.normal(7, 1, sample_count)}, table.index)
    return replace(ViewSet.from_views({"view": table}), samples=samples)


def test_every_batch_is_moved_to_the_overall_mean():
    views = build_view_set(np.random.default_rng(0))
    corrected, effects = remove_nuisance(views, batch="sex")
    table, batches = views.values["view"], views.samples["sex"]
    np.testing.assert_allclose(corrected.values["view"].groupby(batches).mean(), [table.mean()] * 2)
    np.testing.assert_allclose(effects.loc["view"].T, table.groupby(batches).mean() - table.mean(), atol=1e-9)


@given(st.integers(0, 1000))
def test_residuals_are_those_of_weighted_least_squares_with_missing_values(seed):
    rng = np.random.default_rng(seed)
    views = build_view_set(rng)
    table = views.values["view"].mask(rng.random((24, 4)) < 0.1)
    weights = pd.DataFrame(rng.uniform(0.1, 2, table.shape), table.index, table.columns)
    views = replace(views, values={"view": table})
    corrected, _ = remove_nuisance(views, batch="pool", regress_out=["rin", "sex"], working={"view": (table, weights)})
    design = np.column_stack([np.ones(24), build_nuisance_design(views.samples, "pool", ["rin", "sex"])])
    for gene, values in table.items():
        rows, root = values.notna().to_numpy(), np.sqrt(weights[gene].to_numpy())
        coefficients = np.linalg.lstsq((design * root[:, None])[rows], (values * root)[rows])[0]
        assert np.ptp((corrected.values["view"][gene] - (values - design @ coefficients))[rows]) < 1e-7


def test_a_difference_between_studies_is_not_attributed_to_a_nuisance_variable():
    views = build_view_set(np.random.default_rng(0))
    samples = views.samples.assign(rin=views.samples["rin"] + 5 * views.samples["site"])
    table = views.values["view"].mul(0).add(10 * samples["site"] + 0.5 * samples["rin"], axis="index")
    views = replace(views, values={"view": table}, samples=samples)
    corrected, effects = remove_nuisance(views, batch="pool", regress_out="rin", study="site")
    np.testing.assert_allclose(corrected.values["view"].groupby(samples["site"]).std(), 0, atol=1e-7)
    np.testing.assert_allclose(effects, 0, atol=1e-7)


def test_new_samples_get_the_stored_effects_and_unknown_values_are_reported():
    views = build_view_set(np.random.default_rng(0))
    corrected, _ = remove_nuisance(views, batch=None, regress_out=["rin", "sex"])
    design, notes = encode_new_samples(views.samples[::-1], corrected.preparation)
    effects = design @ corrected.preparation["nuisance_effects"].loc["view"].T
    np.testing.assert_allclose(views.values["view"] - effects.loc[views.samples.index], corrected.values["view"])
    assert not notes
    design, notes = encode_new_samples(views.samples[[]].assign(sex="unknown"), corrected.preparation)
    assert not design.any(axis=None)
    assert len(notes) == 2


def test_a_sample_alone_in_its_level_is_recorded():
    views = build_view_set(np.random.default_rng(0), 10)
    corrected, _ = remove_nuisance(views, batch=None, regress_out="sex")
    assert "s9" not in corrected.samples.index
    assert set(corrected.dropped["code"]) == {"alone_in_batch"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": ["pool", "sex"]}, "takes one column"),
        ({"batch": "rin"}, "No view has enough samples"),
        ({"batch": None, "regress_out": "age"}, "has no value for 's0'"),
        ({"batch": None, "regress_out": "ph"}, "no column 'ph'"),
    ],
)
def test_invalid_columns_are_rejected(options, message):
    views = build_view_set(np.random.default_rng(0))
    views = replace(views, samples=views.samples.assign(age=[np.nan, *range(23)]))
    with pytest.raises(cc.InputError, match=message):
        remove_nuisance(views, **options)
