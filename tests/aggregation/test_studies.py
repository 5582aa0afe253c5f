import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import cellchoir as cc
from cellchoir.aggregation.pseudobulk import load_profiles
from cellchoir.aggregation.studies import align_studies, read_cohorts
from cellchoir.aggregation.zero_filled import mark_zero_filled_genes
from cellchoir.io.single_cell.atlas import AtlasOptions


def read_studies(sources, study):
    cohorts = read_cohorts(sources, AtlasOptions(), sample="sample", cell_type="type", study=study, min_samples=4)
    return align_studies(cohorts, study=None if study == "none" else study)


def test_files_with_the_same_samples_are_lanes_or_studies_as_the_user_says(tiny_atlas):
    lanes = [tiny_atlas[:120], tiny_atlas[120:]]
    with pytest.raises(cc.InputError, match=r"same 6 sample names.*--study none.*--study file"):
        read_studies(lanes, None)
    assert read_studies(lanes, "none").samples.index.tolist() == list("abcdef")
    assert read_studies(lanes, "file").samples["file"].tolist() == ["study1"] * 6 + ["study2"] * 6


def test_a_lane_with_few_samples_is_refused_only_if_it_shares_their_names(tiny_atlas):
    is_first = (tiny_atlas.obs["sample"] == "a").to_numpy()
    with pytest.raises(cc.InputError, match=r"same 1 sample names.*--study none"):
        read_studies([tiny_atlas[:120], tiny_atlas[120:][is_first[120:]]], None)
    assert read_studies([tiny_atlas[is_first], tiny_atlas[~is_first]], None).column is None


@pytest.fixture
def cohort():
    """12 samples x 3 types x 400 genes: 300 with hundreds of counts a sample, and 100 with hardly any."""
    rng = np.random.default_rng(0)
    obs = pd.MultiIndex.from_product([[f"S{index:02}" for index in range(12)], list("ABC")]).to_frame(index=False)
    obs = obs.set_axis(["sample", "cell_type"], axis="columns").assign(n_cells=50).rename(index=str)
    rates = np.hstack([rng.lognormal(5, 0.8, (3, 300)), np.full((3, 100), 0.05)])
    return AnnData(rng.poisson(np.tile(rates, (12, 1))), obs, pd.DataFrame(index=[f"G{index}" for index in range(400)]))


def find_unmeasured(cohort, expected_rates=None):
    profiles = mark_zero_filled_genes(load_profiles(cohort), expected_rates)
    mask = profiles.get_measured_mask(np.arange(len(cohort)))
    return np.zeros(cohort.shape, dtype=bool) if mask is None else ~mask


@pytest.mark.parametrize(
    ("column", "gene_count", "is_filled"),
    [
        (None, 3, False),
        (None, 15, True),
        ("condition", 1, False),
        ("condition", 40, False),
        ("condition", 150, True),
        ("site", 1, True),
    ],
)
def test_filled_zeros_are_told_from_genes_that_are_off(cohort, column, gene_count, is_filled):
    cohort.X[:18, :gene_count] = 0
    if column:
        cohort.obs[column] = ["x"] * 18 + ["y"] * 18
    expected = np.zeros(cohort.shape, dtype=bool)
    expected[:18, :gene_count] = is_filled
    np.testing.assert_array_equal(find_unmeasured(cohort), expected)


@pytest.mark.parametrize("is_alias", [False, True])
def test_aliases_are_found_although_their_source_is_the_condition(cohort, is_alias):
    cohort.obs["condition"] = ["x"] * 18 + ["y"] * 18
    if is_alias:
        cohort.X[:, 5:10] = cohort.X[:, :5]
    cohort.X[:18, :5] = cohort.X[18:, 5:10] = 0
    assert find_unmeasured(cohort).sum() == 2 * 18 * 5 * is_alias


def test_sex_linked_genes_are_not_filled(cohort):
    cohort.var_names = ["RPS4Y1", "DDX3Y", *cohort.var_names[2:]]
    cohort.obs["batch"] = ["x"] * 18 + ["y"] * 18
    cohort.X[:18, :2] = 0
    assert not find_unmeasured(cohort).any()


def test_a_new_sample_is_judged_alone_against_known_rates(cohort):
    sums = load_profiles(cohort).sum_by_type()
    cohort.X[:3, :20] = cohort.X[3:6, :2] = 0
    expected = np.zeros(cohort.shape, dtype=bool)
    expected[:3, :20] = True
    rates = sums.T / sums.sum(axis="columns")
    np.testing.assert_array_equal(find_unmeasured(cohort, rates), expected)
    np.testing.assert_array_equal(find_unmeasured(cohort[:3], rates), expected[:3])


@pytest.mark.parametrize("name", ["kang2018_ifnb/cells_16samples", "kuppe2022_mi_toy/pseudobulk"])
def test_real_atlases_have_no_filled_genes_until_some_are_zeroed(public_data, name):
    summed = cc.pseudobulk(public_data / "atlas" / f"{name}.h5ad", sample="sample", cell_type="cell_type")
    assert not find_unmeasured(summed).any()
    is_joined = (summed.obs["sample"].cat.codes % 3 == 0).to_numpy()
    summed.X[is_joined, ::10] = 0
    unmeasured, is_abundant = find_unmeasured(summed), summed.X.sum(axis=0) > 100
    assert unmeasured[is_joined][:, ::10][:, is_abundant[::10]].all()
    assert not unmeasured[~is_joined].any()
