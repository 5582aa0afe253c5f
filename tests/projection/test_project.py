import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import cellchoir as cc


def compute_slope(estimate, target):
    target = target.loc[estimate.index]
    return (estimate * target).sum() / (target**2).sum()


def rotate_planted_scores(model, truth):
    """The planted scores on the model's axes."""
    design = truth.assign(level=1)
    axes = np.linalg.lstsq(design.loc[model.scores.index], model.scores)[0]
    return (design @ axes).set_axis(model.scores.columns, axis="columns")


def assert_reproduced(model, result):
    assert_frame_equal(result.scores.loc[model.scores.index], model.scores, atol=0.05)


def apply_platform_effect(profiles, spread=0.6):
    moved, rng = profiles.copy(), np.random.default_rng(0)
    moved.X = np.round(profiles.X * rng.lognormal(0, spread, profiles.n_vars))
    return moved


def test_the_fitted_cells_get_their_fitted_scores(cohorts):
    assert_reproduced(cohorts.model, cc.project(cohorts.model, cohorts.truth.atlas))
    assert_reproduced(cohorts.model, cc.project(cohorts.model, cohorts.fitted, centre=True))


@pytest.mark.parametrize("method", ["posterior", "pinv"])
def test_half_the_cell_types_do_not_shrink_scores(cohorts, method):
    half = cohorts.fitted[cohorts.fitted.obs["cell_type"].isin(["B", "T/NK"])]
    result = cc.project(cohorts.model, half, method=method)
    assert 0.85 < compute_slope(result.scores, cohorts.model.scores)["Factor1"] < 1.1
    assert {"Mφ", "Fibroblast"} <= set(result.imputed)
    real = cohorts.model.views["Mφ"]
    real = real[real.index.isin(result.scores.index)]
    assert ((result.imputed["Mφ"] - real) ** 2).sum(axis=None) < 0.7 * ((real - real.mean()) ** 2).sum(axis=None)


def test_one_sample_alone_with_its_genes_reordered_gets_the_same_result(cohorts, classified):
    together = classified
    alone = cc.project(cohorts.model, cohorts.new[cohorts.new.obs["sample"] == "S040", ::-1], classify="condition")
    for table in ("scores", "score_sd", "predictions", "diagnostics"):
        assert_frame_equal(getattr(alone, table), getattr(together, table).loc[["S040"]])


def test_missing_genes_neither_shrink_nor_shift_and_unmeasured_is_missing(cohorts):
    new = cohorts.new
    is_kept = new.X.sum(axis=0) < np.quantile(new.X.sum(axis=0), 0.6)
    whole, part = cc.project(cohorts.model, new), cc.project(cohorts.model, new[:, is_kept])
    assert compute_slope(part.scores, whole.scores).between(0.9, 1.1).all()
    assert (part.scores - whole.scores).mean().abs().max() < 0.05
    zeroed = new.copy()
    zeroed.X = new.X * is_kept
    zeroed.varm["measured"] = pd.DataFrame(dict.fromkeys(new.obs["cell_type"].unique(), is_kept), new.var_names)
    assert_frame_equal(cc.project(cohorts.model, zeroed).scores, part.scores)
    del zeroed.varm["measured"]
    assert_frame_equal(cc.project(cohorts.model, zeroed).scores, part.scores, atol=0.02)


def test_zero_filled_genes_do_not_move_the_scores_of_shallow_profiles(public_data):
    path = public_data / "atlas" / "kang2018_ifnb" / "cells_16samples.h5ad"
    profiles = cc.pseudobulk(path, sample="sample", cell_type="cell_type")
    is_fitted = profiles.obs["donor"].factorize()[0] % 3 > 0
    model, new = cc.fit_programs(cc.build_views(profiles[is_fitted].copy()), n_factors=3), profiles[~is_fitted].copy()
    is_kept = np.random.default_rng(0).random(new.n_vars) > 0.25
    expected = cc.project(model, new[:, is_kept].copy()).scores
    new.X = new.X * is_kept
    assert_frame_equal(cc.project(model, new).scores, expected, atol=0.1)


def test_held_out_samples_are_unshrunk_covered_and_seldom_flagged():
    truth = cc.simulate.simulate_views(n_samples=230, active_views=1, missing_views=0.2, seed=2)
    model = cc.fit_programs({name: table[:30] for name, table in truth.views.items()}, n_factors=3)
    result = cc.project(model, {name: table[30:] for name, table in truth.views.items()})
    target = rotate_planted_scores(model, truth.scores).loc[result.scores.index]
    assert compute_slope(result.scores, target).between(0.85, 1.1).all()
    errors = (result.scores - target) / result.score_sd
    assert 0.7 < np.sqrt((errors**2).mean(axis=None)) < 1.3
    assert result.diagnostics["flagged"].mean() < 0.03
    assert not result.cohorts["shifted"].any()


def test_a_sample_with_swapped_labels_is_flagged(cohorts):
    new = cohorts.new.copy()
    labels = new.obs["cell_type"].astype("str")
    new.obs["cell_type"] = labels.mask(new.obs["sample"] == "S040", labels.replace({"B": "Mφ", "Mφ": "B"}))
    result = cc.project(cohorts.model, new)
    assert result.diagnostics["flagged"].sum() <= 2
    assert result.diagnostics.loc["S040", "flagged"]
    assert result.diagnostics.loc["S040", "worst_view"] in ("B", "Mφ")


def test_a_change_of_platform_is_reported_and_centring_removes_it(cohorts):
    moved = apply_platform_effect(cohorts.new)
    assert "set centre (--centre)" in repr(cc.project(cohorts.model, moved))
    assert "another platform" in repr(cc.project(cohorts.model, moved[moved.obs["sample"] == "S040"]))
    before, after = (cc.project(cohorts.model, atlas, centre=True) for atlas in (cohorts.new, moved))
    assert "platform" not in repr(after)
    assert_frame_equal(after.scores, before.scores, atol=0.15)


def test_genes_and_labels_are_translated(cohorts):
    new = cohorts.new.copy()
    new.var_names = "id_" + new.var_names
    new.obs["cell_type"] = new.obs["cell_type"].cat.rename_categories({"B": "CD19+"})
    genes = dict(zip(new.var_names, cohorts.new.var_names, strict=True))
    result = cc.project(cohorts.model, new, gene_map=genes, label_map={"CD19+": "B"})
    assert_frame_equal(result.scores, cc.project(cohorts.model, cohorts.new).scores)


def test_files_are_parts_of_one_atlas_or_cohorts_of_their_own(cohorts):
    new, whole = cohorts.new, cc.project(cohorts.model, cohorts.new).scores
    is_b = new.obs["cell_type"] == "B"
    assert_frame_equal(cc.project(cohorts.model, [new[is_b], new[~is_b]]).scores.loc[whole.index], whole)
    by_sample = cc.project(cohorts.model, [new[new.obs["sample"] == name] for name in whole.index[:3]])
    assert_frame_equal(by_sample.scores, whole[:3])
    assert len(by_sample.cohorts) == 1
    two = cc.project(cohorts.model, [new, apply_platform_effect(new)], study="file")
    assert two.cohorts["shifted"].to_dict() == {"atlas1": False, "atlas2": True}
    np.testing.assert_allclose(two.scores.loc["atlas1:S040"], whole.loc["S040"])


def test_files_of_one_name_in_two_directories_are_the_studies_that_the_fit_saw(cohorts, tmp_path):
    paths = [tmp_path / site / "atlas.h5ad" for site in ("north", "south")]
    for path, profiles in zip(paths, (cohorts.fitted, apply_platform_effect(cohorts.fitted)), strict=True):
        path.parent.mkdir()
        profiles.write_h5ad(path)
    model = cc.find_programs(paths, sample="sample", cell_type="cell_type", study="file", n_factors=3)
    result = cc.project(model, paths, study="file")
    assert list(result.cohorts.index) == ["north", "south"]
    assert_reproduced(model, result)


def test_composition_table_and_batch_pass_through(cohorts):
    fitted = cohorts.fitted.copy()
    in_b = (fitted.obs["batch"] == "B").to_numpy()
    fitted.X = np.where(in_b[:, None], apply_platform_effect(fitted).X, fitted.X)
    table = 100 * cohorts.truth.scores + np.random.default_rng(0).normal(500, 50, (60, 3))
    model = cc.fit_programs(cc.build_views(fitted, composition=True, view={"lab": table}), n_factors=3, batch="batch")
    result = cc.project(model, fitted, view={"lab": table})
    assert_reproduced(model, result)
    assert "30 of 30 samples are from a batch of the model" in repr(result)

    half = fitted[fitted.obs["cell_type"].isin(["B", "T/NK"])]
    together = cc.project(model, half)
    assert together.imputed["lab"].corrwith(table).min() > 0.5
    assert together.imputed["lab"].mean(axis=None) == pytest.approx(500, abs=40)
    for name in together.view_misfit.sort_values("B").index[[0, -1]]:
        assert_frame_equal(cc.project(model, half[half.obs["sample"] == name]).scores, together.scores.loc[[name]])


def test_known_studies_use_their_own_values_and_a_new_one_their_average(cohorts):
    first = cohorts.fitted.obs["sample"].astype("str") <= "S015"
    second = apply_platform_effect(cohorts.fitted[~first & (cohorts.fitted.obs["cell_type"] != "B")], 0.3)[:, 50:]
    studies = [cohorts.fitted[first].copy(), second.copy()]
    model = cc.find_programs(studies, sample="sample", cell_type="cell_type", n_factors=3, composition=True)
    assert_reproduced(model, cc.project(model, studies))
    result = cc.project(model, cohorts.new)
    assert "all got the average study's values" in repr(result)
    assert result.scores.corrwith(rotate_planted_scores(model, cohorts.truth.scores)).min() > 0.9


def test_classes_are_predicted_and_evaluated(cohorts, classified):
    result = classified
    assert list(result.predictions) == ["predicted", "disease", "healthy"]
    assert (result.predictions["predicted"] == result.samples["condition"]).mean() > 0.9
    assert result.out_of_bag_error < 0.1
    assert result.performance[["auroc_lower", "auprc_lower"]].min(axis=None) > 0.8
    unlabelled = cohorts.new.copy()
    del unlabelled.obs["condition"]
    blind = cc.project(cohorts.model, unlabelled, classify="condition")
    assert_frame_equal(blind.predictions, result.predictions)
    assert set(blind.performance["set"]) == {"reference"}


def test_the_smallest_model_gives_finite_scores(tmp_path):
    views = cc.simulate.simulate_views(n_samples=5, n_views=2, n_genes=[40, 1]).views
    model = cc.fit_programs({name: table[:3] for name, table in views.items()}, n_factors=1)
    result = cc.project(model, {"view1": views["view1"][3:], "view2": views["view2"][3:] * np.nan})
    assert np.isfinite(result.scores + result.score_sd).all(axis=None)
    cc.write_report(result, tmp_path / "report.html")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classify": "conditon"}, "Did you mean 'condition'"),
        ({"classify": "age"}, "different numbers, not classes"),
        ({"cell_type": "condition"}, "None of the new cell types"),
        ({"min_cells": 10**6}, "lower min_cells"),
        ({"method": "mean"}, "Choose 'posterior' or 'pinv'"),
        ({"donor": "person"}, "no column 'person'"),
        ({"study": "site"}, "no column 'site'"),
        ({"view": {"lab": pd.DataFrame()}}, "no table view 'lab'"),
    ],
)
def test_mistaken_options(cohorts, options, message):
    with pytest.raises(cc.InputError, match=message):
        cc.project(cohorts.model, cohorts.new, **options)


def test_mistaken_inputs(cohorts):
    with pytest.raises(cc.InputError, match="Centring needs 3 samples"):
        cc.project(cohorts.model, cohorts.new[cohorts.new.obs["sample"] == "S040"], centre=True)
    with pytest.raises(cc.InputError, match="a normalisation of their own"):
        cc.project(cohorts.model, cc.build_views(cohorts.new))
    noise = cc.simulate.simulate_views(signal=0).views
    with pytest.raises(cc.InputError, match="The model has no factors"):
        cc.project(cc.fit_programs(noise), noise)
    with pytest.raises(cc.InputError, match="fitted on plain tables"):
        cc.project(cc.fit_programs(noise, n_factors=1), cohorts.new)


def test_a_sample_of_joined_cell_types_does_not_depend_on_the_others(public_data):
    from anndata import read_h5ad

    directory = public_data / "atlas" / "covid_pbmc_two_cohorts"
    profiles = cc.pseudobulk(directory / "cohort1_pseudobulk.h5ad", sample="sample", cell_type="lineage")
    model = cc.fit_programs(cc.build_views(profiles, remove_background=False), n_factors=2)
    new = read_h5ad(directory / "cohort2_pseudobulk.h5ad")
    together = cc.project(model, new)
    assert together.cohorts["shifted"].all()
    name = new.obs["sample"].value_counts().idxmin()
    assert_frame_equal(cc.project(model, new[new.obs["sample"] == name]).scores, together.scores.loc[[name]])
