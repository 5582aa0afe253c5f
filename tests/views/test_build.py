from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, concat

import cellchoir as cc
from cellchoir.aggregation.pseudobulk import load_profiles
from cellchoir.aggregation.studies import align_studies
from cellchoir.views import expression
from cellchoir.views.view_set import ViewSet

ORACLE = Path(__file__).parents[1] / "stats" / "r_oracle"


def build_profiles(counts, cell_type="T/NK", n_cells=100):
    obs = pd.DataFrame({"sample": [f"s{n:02}" for n in range(len(counts))], "cell_type": cell_type, "n_cells": n_cells})
    return AnnData(counts, obs.rename(index=str))


def test_a_count_gives_the_papers_log_cpm():
    counts = np.loadtxt(ORACLE / "deep36_counts.tsv.gz", dtype=np.int64).T
    counts = counts[:, counts.sum(axis=0) >= 15]
    view = cc.build_views(build_profiles(counts), min_count=0, variable_genes="all")["T/NK"]
    sizes = counts.sum(axis=1) * pd.read_table(ORACLE / "deep36_samples.tsv.gz")["tmm"].to_numpy()
    np.testing.assert_allclose(view.X, np.log1p(counts / sizes[:, None] * 1e6), atol=5e-3)


def test_background_leaves_the_views(planted, planted_profiles):
    def compute_foreign_share(views):
        others = {name: planted.markers.query("cell_type != @name")["gene"] for name in views.mod}
        return max(genes.isin(views[name].var_names).mean() for name, genes in others.items())

    assert compute_foreign_share(cc.build_views(planted_profiles, remove_background=False)) > 0.3
    views = cc.build_views(planted_profiles)
    assert compute_foreign_share(views) < 0.05
    found = views.uns["markers"].merge(planted.markers)
    assert len(found) > 0.95 * max(len(planted.markers), len(views.uns["markers"]))


def test_every_gene_and_profile_is_kept_or_has_a_reason(planted_profiles):
    views = cc.build_views(planted_profiles, min_cells=50)
    dropped = views.uns["dropped"]
    for name, view in views.mod.items():
        own = dropped[dropped["view"] == name].groupby("kind")["name"].agg(list)
        assert sorted([*own["gene"], *view.var_names]) == sorted(planted_profiles.var_names)
        assert sorted([*own["profile"], *view.obs_names]) == sorted(
            planted_profiles.obs.query("cell_type == @name")["sample"]
        )
        assert view.n_obs < views.n_obs
    assert {"condition", "age", "donor"} <= set(views.obs.columns)


def test_a_gene_that_only_one_group_expresses_stays():
    rng = np.random.default_rng(0)
    means = np.tile(rng.lognormal(4, 1, 300), (12, 1))
    means[:6, 0], means[6:, 0] = 0, 500
    assert "0" in cc.build_views(build_profiles(rng.poisson(means)))["T/NK"].var_names


@pytest.mark.parametrize(("depth", "n_cells", "min_count"), [(150, 12, 3), (2000, 30, 10), (300_000, 60, 100)])
def test_the_count_follows_the_depth(depth, n_cells, min_count):
    atlas = cc.simulate.simulate_atlas(n_samples=8, n_cell_types=1, n_genes=2000, depth=depth, n_cells=n_cells).atlas
    view = cc.build_views(atlas, min_cells=1, weighting="none")["B"]
    assert view.uns["normalisation"]["min_count"].item() == min_count
    assert view.n_vars > 30


def test_pagoda_keeps_fewer_genes_and_they_are_program_genes(planted, planted_profiles):
    strict, lenient = (cc.build_views(planted_profiles, variable_genes=name)["B"] for name in ("pagoda", "scran"))
    assert strict.n_vars < lenient.n_vars
    assert planted.loadings.loc["B"].loc[strict.var_names].any(axis="columns").mean() > 0.9


def test_order_does_not_matter_and_the_input_is_unchanged(planted_profiles):
    rng = np.random.default_rng(0)
    shuffled = planted_profiles[
        rng.permutation(planted_profiles.n_obs), rng.permutation(planted_profiles.n_vars)
    ].copy()
    before = shuffled.copy()
    actual, expected = cc.build_views(shuffled)["Mφ"].to_df(), cc.build_views(planted_profiles)["Mφ"].to_df()
    pd.testing.assert_frame_equal(actual, expected, check_like=True)
    np.testing.assert_array_equal(shuffled.X, before.X)
    pd.testing.assert_frame_equal(shuffled.obs, before.obs)


def test_unmeasured_genes_are_neither_features_nor_markers(planted, planted_profiles):
    profiles = planted_profiles.copy()
    hidden = cc.build_views(profiles)["B"].var_names.difference(planted.markers["gene"])[:40]
    measured = pd.DataFrame(True, profiles.var_names, profiles.obs["cell_type"].cat.categories.tolist())
    measured.loc[hidden, ["B", "Mφ", "T/NK"]] = False
    profiles.varm["measured"] = measured
    profiles.X = profiles.X * measured[profiles.obs["cell_type"]].to_numpy().T
    views = cc.build_views(profiles)
    assert not views.uns["markers"]["gene"].isin(hidden).any()
    assert set(views.uns["dropped"].query("view == 'B' and reason == 'not measured'")["name"]) == set(hidden)


def test_other_views_are_matched_by_name(planted_profiles):
    samples = planted_profiles.obs["sample"].unique().tolist()
    table = pd.DataFrame({"crp": np.arange(len(samples)), "flat": 1.0}, samples)[:1:-1]
    table.loc["unmatched"] = 5
    views = cc.build_views(planted_profiles, composition=True, view={"blood": table})
    assert views["blood"].to_df()["crp"].to_dict() == table["crp"].drop("unmatched").to_dict()
    assert set(views.uns["dropped"].query("view == 'blood'")["name"]) == {"unmatched", "flat", *samples[:2]}
    logs = np.log(
        pd.crosstab(
            planted_profiles.obs["sample"],
            planted_profiles.obs["cell_type"],
            planted_profiles.obs["n_cells"],
            aggfunc="sum",
        ).fillna(0)
        + 0.5
    )
    assert views["composition"].to_df().loc["S003", "B"] == pytest.approx(
        logs.loc["S003", "B"] - logs.loc["S003"].mean()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_cells": 1000}, r"the best has \d+. Lower min_cells"),
        ({"min_count": 1e9}, "Lower min_count"),
        ({"min_samples": 30}, "only 24 samples"),
        ({"variable_genes": "seurat"}, "Choose 'scran'"),
        ({"view": {"B": pd.DataFrame({"x": [1, 2]}, ["S001", "S002"])}}, "Two views are named 'B'"),
        ({"view": {"x": pd.DataFrame({"x": ["a", "b"]}, ["S001", "S002"])}}, "non-numeric"),
        ({"view": {"x": pd.DataFrame({"x": [1, 2]}, ["p", "q"])}}, "shares no sample"),
    ],
)
def test_mistakes_are_named(planted_profiles, options, message):
    with pytest.raises(cc.InputError, match=message):
        cc.build_views(planted_profiles, **options)


def test_normalised_profiles_are_refused(planted_profiles):
    logged = planted_profiles.copy()
    logged.X = np.log1p(logged.X)
    with pytest.raises(cc.InputError, match="not whole numbers"):
        cc.build_views(logged)


def test_a_marker_of_two_types_in_three_leaves_the_third():
    rng = np.random.default_rng(0)
    means = np.tile(rng.lognormal(5, 0.5, 400), (3, 12, 1))
    means[:2, :, :30] *= 10
    means[2, :, :30] *= rng.uniform(1, 4, (12, 1))  # Ambient RNA.
    counts = rng.negative_binomial(50, 50 / (50 + means))
    profiles = concat([build_profiles(part, name) for part, name in zip(counts, "ABC", strict=True)], index_unique="-")
    views = cc.build_views(profiles, variable_genes="all", weighting="none")
    assert [(views[name].var_names.astype(int) < 30).sum() for name in "ABC"] == [30, 30, 0]
    assert "background: a marker of most other types" in set(views.uns["dropped"]["reason"])
    assert (views.uns["markers"]["log2_fold_change"] > 1).all()


def test_program_genes_are_selected_among_profiles_of_3_to_3000_cells():
    rng, cell_counts = np.random.default_rng(0), np.geomspace(3, 3000, 24).round()
    is_program_gene = np.arange(2000) < 150
    log_rates = rng.normal(0, 1.5, 2000) + np.outer(
        rng.normal(size=24), 0.3 * is_program_gene * rng.choice([-1, 1], 2000)
    )
    rates = np.exp(log_rates + rng.normal(0, 0.15, log_rates.shape))
    counts = rng.poisson(rates / rates.sum(axis=1, keepdims=True) * 1000 * cell_counts[:, None])
    profiles = build_profiles(counts, n_cells=cell_counts.astype(int))
    weighted, unweighted = (
        cc.build_views(profiles, weighting=name, min_cells=2)["T/NK"] for name in ("counts", "none")
    )
    assert cc.build_views(profiles)["T/NK"].n_obs == 24
    recall, unweighted_recall = ((view.var_names.astype(int) < 150).sum() / 150 for view in (weighted, unweighted))
    assert recall > max(0.85, unweighted_recall + 0.1)


def test_a_large_study_keeps_its_most_variable_genes(planted, planted_profiles, monkeypatch):
    monkeypatch.setattr(expression, "_MAX_VALUE_COUNT", 0)
    monkeypatch.setattr(expression, "_MIN_GENE_LIMIT", 100)
    views = cc.build_views(planted_profiles)
    assert views["B"].n_vars == 100
    assert planted.loadings.loc["B"].loc[views["B"].var_names].any(axis="columns").mean() > 0.95
    assert "not among the 100 most variable" in set(views.uns["dropped"]["reason"])


def test_expressed_views_extend_the_views_by_the_genes_that_are_not_variable(planted_profiles):
    views = ViewSet.from_views(cc.build_views(planted_profiles))
    studies = align_studies({"": load_profiles(planted_profiles)}, study=None)
    for name, values in expression.iterate_expressed_views(studies, views.preparation):
        fitted = views.values[name]
        np.testing.assert_allclose(values.loc[fitted.index, fitted.columns], fitted)
        expected = views.dropped.query("view == @name and code == 'not_variable'")["name"]
        assert set(values.columns) - set(fitted.columns) == set(expected)
