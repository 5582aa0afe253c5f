from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import silhouette_samples

import cellchoir as cc
from cellchoir.io.tables.gene_sets import read_gene_sets
from cellchoir.simulate import simulate_atlas, simulate_views


@pytest.fixture(scope="module")
def disease_factor(planted, planted_model):
    return planted_model.scores.corrwith(planted.scores["Program1"]).abs().idxmax()


@pytest.fixture(scope="module")
def gene_sets(planted):
    rng, truth = np.random.default_rng(0), planted.loadings.loc["B", "Program1"]
    sets = {"up in disease": truth.index[truth > 0], "down in disease": truth.index[truth < 0], "tiny": truth.index[:3]}
    sets |= {f"random {n}": rng.choice(truth.index, 40, replace=False) for n in range(150)}
    return pd.DataFrame([(name, gene) for name, genes in sets.items() for gene in genes], columns=["source", "target"])


def test_signatures_are_the_loadings_past_the_cut_and_name_their_group(planted, planted_model, disease_factor):
    table = cc.signatures(planted_model)
    assert len(table) == (planted_model.loadings.abs() >= 0.1).to_numpy().sum()
    own = table[table["factor"] == disease_factor].join(planted.loadings["Program1"], on=["view", "target"])
    moved = own[own["Program1"] != 0]
    assert len(moved) > 0.9 * (planted.loadings["Program1"] != 0).sum()
    assert (moved["high_in"] == np.where(moved["Program1"] > 0, "condition: disease", "condition: healthy")).all()


def test_sizes_and_overlaps_match_plain_sets(planted_model):
    table = cc.signatures(planted_model, min_loading=0.2)
    sets = table.groupby(["factor", "direction", "view"])["target"].agg(set)
    for row in cc.signature_overlaps(table).itertuples():
        a, b = sets[row.factor, row.direction, row.view], sets[row.factor, row.direction, row.other_view]
        assert (row.n_shared, row.jaccard) == (len(a & b), len(a & b) / len(a | b))
    for row in cc.signature_sizes(table).itertuples():
        family = sets[row.factor, row.direction]
        assert row.n_specific == len(family[row.view] - set().union(*family.drop(row.view)))


def test_signatures_are_exported_as_gmt(planted_model, tmp_path):
    planted_model.save(tmp_path / "model")
    columns = ["source", "target"]
    assert read_gene_sets(tmp_path / "model" / "signatures.gmt")[columns].equals(
        planted_model.analyses["signatures"][columns]
    )
    assert "\thigh in condition: disease\t" in (tmp_path / "model" / "signatures.gmt").read_text(encoding="utf-8")


def test_enrichment_finds_planted_sets_and_random_ones_at_the_nominal_rate(planted_model, disease_factor, gene_sets):
    table = cc.enrich(planted_model, gene_sets)
    top = table.query("factor == @disease_factor and view == 'B'").head(2).set_index("gene_set")
    assert top["high_in"].to_dict() == {"up in disease": "condition: disease", "down in disease": "condition: healthy"}
    assert 0.03 < (table[table["gene_set"].str.startswith("random")]["p_value"] < 0.05).mean() < 0.07
    assert "tiny" not in set(table["gene_set"])


def test_overrepresentation_is_fishers_test_within_the_view(planted_model, gene_sets):
    row = cc.overrepresent(planted_model, gene_sets).iloc[0]
    loadings = planted_model.loadings.loc[row["view"], row["factor"]] * (1 if row["direction"] == "positive" else -1)
    in_set = loadings.index.isin(gene_sets.loc[gene_sets["source"] == row["gene_set"], "target"])
    expected = stats.fisher_exact(pd.crosstab(loadings >= 0.1, in_set), alternative="greater").pvalue
    assert row["p_value"] == pytest.approx(expected, rel=1e-6, abs=0)
    assert row["gene_set"].endswith("in disease")


def test_gene_sets_meet_ensembl_ids_through_the_atlas(planted, planted_model, gene_sets):
    atlas = planted.atlas.copy()
    atlas.var = pd.DataFrame(
        {"feature_name": atlas.var_names.to_numpy()}, [f"ENSG{n:011}" for n in range(atlas.n_vars)]
    )
    model = cc.find_programs(atlas, sample="sample", cell_type="cell_type", gene_sets=gene_sets)
    np.testing.assert_allclose(model.analyses["enrichment"]["score"], cc.enrich(planted_model, gene_sets)["score"])
    assert model.analyses["signatures"]["symbol"].str.startswith("G0").all()
    assert "tiny" in set(model.dropped.query("kind == 'gene set'")["name"])


def test_technical_factors_are_flagged(planted_model):
    assert (cc.diagnose(planted_model)["flags"] == "").all()
    profiles = planted_model.preparation["profiles"].copy()
    profiles["library_size"] *= np.exp(planted_model.scores["Factor1"]).reindex(profiles.index, level="sample")
    profiles["n_cells"] = profiles["n_cells"] * np.exp(-planted_model.scores["Factor2"]).reindex(
        profiles.index, level="sample"
    )
    scores = planted_model.scores.copy()
    scores.loc["S007", "Factor3"] = 12
    checks = cc.diagnose(replace(planted_model, scores=scores, preparation={"profiles": profiles}))
    assert checks["flags"].tolist() == ["follows depth", "follows cell number", "rests on one sample"]
    assert checks["top_sample"][2] == "S007"
    assert checks["cells_correlation"][1] < -0.6


def test_stability_tells_planted_factors_from_surplus_ones():
    model = cc.fit_programs(simulate_views(n_factors=2, signal=0.5).views, n_factors=4)
    result = cc.assess_stability(model, n_refits=12)
    assert result.factors["stable"].tolist() == [True, True, False, False]
    assert result.factors["reproducibility"][:2].min() > 0.85
    assert result.factors["agreement"][2:].abs().max() < 0.1
    assert result.genes.query("factor == 'Factor1'")[["same_sign", "in_top"]].mean().min() > 0.7
    pd.testing.assert_frame_equal(result.genes, cc.assess_stability(model, n_refits=12).genes)


def test_a_donors_own_pattern_does_not_pass_for_a_stable_factor():
    rng, donors = np.random.default_rng(0), np.arange(48) // 6
    view = pd.DataFrame(np.outer(donors == 0, rng.normal(0, 2, 300)) + rng.normal(size=(48, 300)))
    model = cc.fit_programs({"a": view}, n_factors=2, metadata=pd.DataFrame({"donor": donors}))
    assert cc.assess_stability(model, n_refits=12, donor="none").factors["stable"][0]
    assert not cc.assess_stability(model, n_refits=12).factors["stable"].any()


def test_state_dependent_and_independent_genes_are_told_apart():
    truth = simulate_atlas(states=True, n_cells=150, n_cell_types=2, n_programs=1, seed=0)
    model = cc.find_programs(truth.atlas, sample="sample", cell_type="cell_type", covariate="condition", state="state")
    planted = truth.state_genes.rename(columns={"cell_type": "view"})
    markers = model.analyses["state_markers"].query("state == 'activated'")
    assert len(markers.merge(planted)) > 0.9 * len(planted)
    # Activated cells come mostly from diseased samples, so the program's genes mark them too.
    assert len(markers.merge(planted)) + markers.join(truth.loadings, on=["view", "gene"])["Program1"].gt(
        0
    ).sum() > 0.95 * len(markers)
    split = model.analyses["state_variance"].query("factor == 'Factor1'")
    of_state, of_program = split.merge(planted), split.join(truth.loadings, on=["view", "gene"]).query("Program1 != 0")
    assert (of_state["dependence"] == "state-dependent").mean() > 0.9
    assert (of_program["dependence"] == "state-independent").mean() > 0.9
    assert of_state["log2_ratio"].median() < 0 < 2 < of_program["log2_ratio"].median()
    best = model.analyses["state_enrichment"].iloc[0]
    assert (best["state"], best["high_in"]) in {("activated", "condition: disease"), ("resting", "condition: healthy")}
    tests = model.analyses["state_tests"].query("factor == 'Factor1' and view == 'B'").squeeze()
    expected = stats.ttest_1samp(split.query("view == 'B'")["log2_ratio"], 0)
    np.testing.assert_allclose([tests["statistic"], tests["p_value"]], expected)


@pytest.mark.parametrize("storage", ["csr", "csc"])
def test_state_markers_are_welch_tests_on_single_cells(storage):
    atlas = simulate_atlas(states=True, n_samples=6, n_cell_types=2, n_genes=300).atlas
    atlas.X = atlas.X.asformat(storage)
    model = cc.find_programs(atlas, sample="sample", cell_type="cell_type")
    row = cc.cell_states(model, atlas, state="state").markers.iloc[0]
    cells = atlas[atlas.obs["cell_type"] == row["view"]]
    counts = cells.to_df()
    values, is_own = (
        np.log1p(1e4 * counts[row["gene"]] / counts.sum(axis="columns")),
        cells.obs["state"] == row["state"],
    )
    np.testing.assert_allclose(
        [row["statistic"], row["p_value"]], stats.ttest_ind(values[is_own], values[~is_own], equal_var=False)
    )
    with pytest.raises(cc.InputError, match="No cell type has two states"):
        cc.cell_states(model, atlas, state="cell_type")


def test_tucker_recovers_the_programs_on_complete_samples(planted, planted_model, planted_profiles, recovery):
    result = cc.tucker(planted_model, planted_profiles)
    assert recovery(result.scores, planted.scores).min() > 0.9
    assert result.scores.corrwith(planted.scores["Program1"]).abs().max() > 0.9
    assert sorted([*result.scores.index, *result.dropped.query("kind == 'Tucker sample'")["name"]]) == list(
        planted.scores.index
    )
    assert result.variance.is_monotonic_decreasing


def test_silhouettes_align_by_name_and_the_better_embedding_wins():
    rng = np.random.default_rng(0)
    labels = pd.Series(np.repeat(["a", "b"], 15)).add_prefix("s")
    noise = pd.DataFrame(rng.normal(size=(30, 2)), labels.index)
    good = noise.add(5 * (labels == "a"), axis="index")
    widths = cc.silhouettes({"good": good[::-1], "noise": noise[1:]}, labels)
    np.testing.assert_allclose(
        widths.query("embedding == 'good'")["silhouette"], silhouette_samples(good[1:], labels[1:])
    )
    tests = cc.compare_embeddings(widths)
    assert (tests["effect"] > 0.5).all()
    assert (tests["p_adjusted"] < 0.001).all()
