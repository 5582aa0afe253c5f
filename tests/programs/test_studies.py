import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, concat

import cellchoir as cc

COLUMNS = {"sample": "sample", "cell_type": "cell_type"}


@pytest.fixture(scope="module")
def studies():
    """Two studies on different platforms. Both have the first two programs, and only "one" has the third."""
    truth = cc.simulate.simulate_atlas(n_samples=48, n_genes=1200, seed=4)
    profiles = cc.pseudobulk(truth.atlas, **COLUMNS)
    rng, obs = np.random.default_rng(0), profiles.obs
    second = obs["sample"].astype("str").gt("S024").to_numpy()
    third = truth.loadings["Program3"].unstack().loc[obs["cell_type"], profiles.var_names].to_numpy()
    undone = np.exp(-third * truth.scores.loc[obs["sample"], ["Program3"]].to_numpy())
    counts = rng.poisson(profiles.X * undone * rng.lognormal(-1, 0.7, profiles.n_vars))
    scores = truth.scores.assign(Program3=truth.scores["Program3"].where(truth.scores.index <= "S024", 0))
    return profiles[~second].copy(), AnnData(counts[second], obs[second].copy(), profiles.var), scores


@pytest.fixture(scope="module")
def joint(studies):
    return cc.find_programs(studies[:2], **COLUMNS, covariate="condition")


def test_shared_and_specific_programs_are_separated(studies, joint):
    truth = studies[2] - studies[2].groupby(joint.studies).transform("mean")
    assert joint.scores.shape[1] == 3
    table = joint.analyses["study_factors"]
    for program, active in (("Program1", 2), ("Program2", 2), ("Program3", 1)):
        r = joint.scores.corrwith(truth[program]).abs()
        assert r.max() > 0.9
        own = table[table["active"] & (table["factor"] == r.idxmax())]
        assert (len(own), set(own["scope"])) == (active, {"shared" if active == 2 else "specific"})
        assert own["correlation"].min() > 0.9
    tests = joint.analyses["study_associations"]
    assert tests.groupby(["study", "fit"])["p_adjusted"].min().lt(0.001).tolist() == [True] * 4
    assert list(joint.tables()["variance"].columns[:3]) == ["view", "study", "Factor1"]


def test_a_column_of_studies_gives_what_files_give(studies, joint):
    both = concat({"study1": studies[0], "study2": studies[1]}, label="cohort")
    model = cc.find_programs(both, **COLUMNS, study="cohort")
    pd.testing.assert_frame_equal(model.scores, joint.scores, atol=1e-3)


def test_labels_genes_and_sample_names_are_aligned(studies, joint):
    other = studies[1][:, ::-1].copy()
    other.obs["cell_type"] = other.obs["cell_type"].cat.rename_categories({"B": "B cell", "Fibroblast": "fibroblast"})
    other.obs["sample"] = other.obs["sample"].cat.rename_categories(lambda name: f"S{int(name[1:]) - 24:03}")
    other.var = pd.DataFrame(
        {"gene_symbols": other.var_names.to_numpy()}, [f"ENSG{n:011}.2" for n in range(other.n_vars)]
    )
    labels = pd.DataFrame({"study": ["study1", "study2"], "label": ["B", "B cell"], "cell_type": "B"})
    model = cc.find_programs([studies[0], other], **COLUMNS, study="file", label_map=labels)
    assert model.scores.index[[0, -1]].tolist() == ["study1:S001", "study2:S024"]
    np.testing.assert_allclose(model.scores, joint.scores, atol=1e-3)


def test_a_label_map_may_name_only_a_later_study_but_must_name_some(studies, joint):
    other = studies[1].copy()
    other.obs["cell_type"] = other.obs["cell_type"].cat.rename_categories({"B": "CD19+"})
    model = cc.find_programs([studies[0], other], **COLUMNS, label_map={"CD19+": "B"})
    np.testing.assert_allclose(model.scores, joint.scores, atol=1e-3)
    with pytest.raises(cc.InputError, match=r"\('CD20\+'\) names none of the cell types"):
        cc.find_programs([studies[0], other], **COLUMNS, label_map={"CD20+": "B"})


def test_genes_that_a_study_lacks_are_missing(studies):
    view = cc.build_views({"one": studies[0], "two": studies[1][:, 200:]})["B"].to_df()
    lacking = view.loc[:, view.columns.isin(studies[0].var_names[:200])]
    assert lacking.shape[1] > 20
    assert lacking.isna().all(axis="columns").tolist() == (view.index > "S024").tolist()


def test_a_label_map_merges_types(planted_profiles):
    views = cc.build_views(planted_profiles, label_map={"B": "lymphoid", "T/NK": "lymphoid"})
    assert list(views.mod) == ["Fibroblast", "Mφ", "lymphoid"]
    assert views.uns["cell_counts"].to_numpy().sum() == planted_profiles.obs["n_cells"].sum()


def test_confounded_and_unrelated_studies_are_refused(studies):
    ill, well = (
        part[part.obs["condition"] == level] for part, level in zip(studies, ("disease", "healthy"), strict=False)
    )
    with pytest.raises(cc.InputError, match="'study' is confounded with 'condition'"):
        cc.find_programs([ill, well], **COLUMNS, covariate="condition")
    renamed = studies[1].copy()
    renamed.obs["cell_type"] = renamed.obs["cell_type"].cat.rename_categories("type {}".format)
    with pytest.raises(cc.InputError, match="share no cell type"):
        cc.find_programs([studies[0], renamed], **COLUMNS)


@pytest.mark.parametrize("column", ["sample", "cell_type"])
def test_files_of_one_sample_or_cell_type_are_one_atlas(planted_profiles, planted_model, column):
    parts = [planted_profiles[rows].copy() for rows in planted_profiles.obs.groupby(column).indices.values()]
    pd.testing.assert_frame_equal(
        cc.find_programs(parts, **COLUMNS).scores, planted_model.scores, check_like=True, atol=1e-3
    )


def test_a_program_of_one_study_does_not_split_the_shared_ones():
    rng = np.random.default_rng(0)
    scores, loadings = rng.normal(size=(2, 25, 4)), rng.normal(0, 0.3, (4, 800))
    scores[0, :, 3] = scores[1, :, 2] = 0
    counts = rng.poisson(np.exp(rng.normal(6, 1, 800) + scores @ loadings + rng.normal(0, 0.1, (2, 25, 800))))
    obs = pd.DataFrame({"sample": range(25), "cell_type": "T/NK", "n_cells": 100}).rename(index=str)
    model = cc.fit_programs(cc.build_views({"one": AnnData(counts[0], obs), "two": AnnData(counts[1], obs)}))
    assert model.scores.shape[1] == 4
    assert (model.scales == 1).all(axis=None)


def test_views_of_one_study_that_were_fitted_as_several_can_be_analyzed(planted_profiles):
    model = cc.fit_programs(cc.build_views(planted_profiles), n_factors=2, study="batch")
    tests = cc.analyze_programs(model, planted_profiles).analyses["gene_tests"]
    assert len(tests) > model.loadings.size
