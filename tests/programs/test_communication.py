from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, concat
from matplotlib.figure import Figure
from scipy import sparse, stats

import cellchoir as cc

COLUMNS = {"sample": "sample", "cell_type": "cell_type"}
SENDER, RECEIVER = 0, 2
NULL_LIGANDS = [f"NULL{number}" for number in range(50)]
PAIRS = pd.DataFrame(
    [
        *[("LIGAND", receptor) for receptor in ("ALPHA_BETA", "ALPHA_SILENT", "ALPHA_ABSENT")],
        *[(ligand, "COMMON") for ligand in NULL_LIGANDS],
    ],
    columns=["ligand", "receptor"],
)


@pytest.fixture(scope="module")
def truth():
    """Two samples per donor. LIGAND follows a program in one type, and only one type has both receptor subunits."""
    truth = cc.simulate.simulate_atlas(n_genes=300, n_cells=40, missing=0, samples_per_donor=2, seed=2)
    obs, rng = truth.atlas.obs, np.random.default_rng(0)
    types, donors = pd.Categorical(obs["cell_type"]).codes, pd.factorize(obs["donor"])[0]
    scores = truth.scores.iloc[:, 0].reindex(obs["sample"]).to_numpy()
    rates = {"LIGAND": np.where(types == SENDER, np.exp(scores / scores.std()), 0), "SILENT": 0, "COMMON": 1}
    rates |= {"ALPHA": 1, "BETA": types == RECEIVER}
    rates |= {name: 0.5 * rng.lognormal(0, 0.3, (donors.max() + 1, 4))[donors, types] for name in NULL_LIGANDS}
    rates = pd.DataFrame(rates, obs.index, dtype=float)
    added = AnnData(sparse.csr_matrix(rng.poisson(rates)), obs, pd.DataFrame(index=rates.columns))
    return replace(truth, atlas=concat([truth.atlas, added], axis="var", merge="first"))


@pytest.fixture(scope="module")
def profiles(truth):
    return cc.pseudobulk(truth.atlas, **COLUMNS)


@pytest.fixture(scope="module")
def model(profiles):
    return cc.find_programs(profiles, ligand_receptor=PAIRS, n_factors=3, **COLUMNS)


def test_the_planted_sender_and_receiver_are_ranked_first(model, truth):
    table, types = model.analyses["communication"], sorted(model.cell_types)
    planted = model.scores.corrwith(truth.scores.iloc[:, 0])
    factor = planted.abs().idxmax()
    assert table.iloc[0, :5].tolist() == [factor, types[SENDER], types[RECEIVER], "LIGAND", "ALPHA_BETA"]
    assert table["p_adjusted"].iloc[0] < 0.01
    assert np.sign(table["loading"].iloc[0]) == np.sign(planted[factor])
    assert table["score"].is_monotonic_decreasing
    assert f"LIGAND from {types[SENDER]} to ALPHA_BETA on {types[RECEIVER]}" in " ".join(model.findings())


def test_a_receiver_needs_every_subunit(model):
    table = model.analyses["communication"]
    assert table.loc[table["ligand"] == "LIGAND", ["receptor", "receiver"]].nunique().tolist() == [1, 1]
    codes = model.dropped.set_index("name")["code"]
    assert (codes["LIGAND -> ALPHA_SILENT"], codes["LIGAND -> ALPHA_ABSENT"]) == ("low_expression", "unmatched")


def test_a_score_that_differs_between_donors_gives_the_nominal_rate(model, profiles):
    """Treating a donor's samples as independent would inflate it."""
    donors = pd.factorize(model.samples["donor"])[0]
    scores = np.random.default_rng(0).normal(size=(donors.max() + 1, model.scores.shape[1]))[donors]
    null_model = replace(model, scores=pd.DataFrame(scores, model.scores.index, model.scores.columns))
    rates = []
    for donor in ("donor", "none"):
        table = cc.analyze_programs(null_model, profiles, ligand_receptor=PAIRS, donor=donor).analyses["communication"]
        p_values = table.drop_duplicates(["factor", "sender", "ligand"])["p_value"]
        rates.append((p_values < 0.05).mean())
    low, high = stats.binom.interval(0.999, len(p_values), 0.05)
    assert low / len(p_values) <= rates[0] <= high / len(p_values) < rates[1]


def test_the_view_averages_the_log_expression_of_ligand_and_receptor(profiles, tmp_path):
    options = {"ligand_receptor": PAIRS, "ligand_receptor_view": True, "variable_genes": "all", "n_factors": 3}
    cc.find_programs(profiles, **options, **COLUMNS).save(tmp_path / "model")
    model = cc.load(tmp_path / "model")
    features = model.preparation["ligand_receptor"]
    assert not features.duplicated(["sender", "ligand_gene"]).any()
    assert not features.duplicated(["receiver", "receptor_gene"]).any()
    for name, row in features.iterrows():
        expected = (model.views[row.sender][row.ligand_gene] + model.views[row.receiver][row.receptor_gene]) / 2
        observed = model.views["ligand-receptor"][name].dropna()
        np.testing.assert_allclose(observed, expected[observed.index], rtol=1e-5)
    projection = cc.project(model, profiles)
    assert not projection.dropped["code"].eq("imputed").any()
    np.testing.assert_allclose(projection.scores.loc[model.scores.index], model.scores, atol=0.1)


def test_the_summary_names_no_interaction_of_a_flagged_factor(model):
    diagnostics = model.analyses["diagnostics"].drop(columns="flag_codes").assign(flags="follows batch")
    summary = " ".join(replace(model, analyses=model.analyses | {"diagnostics": diagnostics}).findings())
    assert "each such factor has a warning" in summary
    assert "LIGAND from" not in summary


def test_symbols_of_another_species_are_reported(model, profiles):
    pairs = PAIRS.map(str.title)
    result = cc.analyze_programs(model, profiles, ligand_receptor=pairs)
    assert result.analyses["communication"]["receptor"].iloc[0] == "Alpha_Beta"
    assert "paired by letter case" in " ".join(result.findings())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ligand_receptor": PAIRS.set_axis(["a", "b"], axis="columns")}, "needs the columns 'ligand' and 'receptor'"),
        ({"ligand_receptor": PAIRS.assign(receptor=None)}, "lacks a ligand or a receptor"),
        ({"ligand_receptor": pd.DataFrame({"ligand": ["X"], "receptor": ["Y"]})}, "Only 0 genes"),
        ({"ligand_receptor_view": True}, "needs a table of pairs"),
    ],
)
def test_invalid_options_are_rejected(profiles, options, message):
    with pytest.raises(cc.InputError, match=message):
        cc.find_programs(profiles, **options, **COLUMNS)


def test_profiles_of_other_cell_types_are_rejected(model, profiles):
    with pytest.raises(cc.InputError, match="no sample of view"):
        cc.analyze_programs(model, profiles[profiles.obs["cell_type"] != "B"].copy(), ligand_receptor=PAIRS)


def test_no_expressed_pair_gives_an_empty_table_and_empty_plots(model, profiles, tmp_path):
    result = cc.analyze_programs(model, profiles, ligand_receptor=PAIRS[1:2])
    assert result.analyses["communication"].empty
    assert "no pair has both" in " ".join(result.findings())
    for plot in (cc.pl.communication_network, cc.pl.communication_dots):
        assert "o significant interaction" in plot(result, "Factor1", ax=Figure().subplots()).texts[-1].get_text()


def test_plots_show_the_planted_interaction(model):
    top = model.analyses["communication"].iloc[0]
    ax = cc.pl.communication_dots(model, top["factor"], ax=Figure().subplots())
    x, y = ax.collections[0].get_offsets()[0].astype(int)
    assert ax.get_xticklabels()[x].get_text() == f"{top['sender']} → {top['receiver']}"
    assert ax.get_yticklabels()[y].get_text() == "LIGAND → ALPHA_BETA"
    ax = cc.pl.communication_network(model, top["factor"], ax=Figure().subplots())
    assert max(patch.get_linewidth() for patch in ax.patches) == pytest.approx(6)
    assert [text.get_text() for text in ax.texts] == sorted(model.cell_types)
    with pytest.raises(cc.InputError, match="no factor 'Factor99'"):
        cc.pl.communication_network(model, "Factor99")


def test_a_gene_that_is_ambient_rna_in_one_study_is_not_expressed(model, profiles):
    sender, background = sorted(model.cell_types)[SENDER], model.preparation["background"]
    background = background.assign(other=background.iloc[:, 0])
    background.loc[(sender, "LIGAND"), "other"] = 1
    joint = replace(model, preparation=model.preparation | {"background": background})
    ligands = cc.analyze_programs(joint, profiles, ligand_receptor=PAIRS).analyses["communication"]["ligand"]
    assert set(ligands) == set(model.analyses["communication"]["ligand"]) - {"LIGAND"}


def test_monocyte_chemokines_lead_the_interferon_factor(public_data):
    atlas = public_data / "atlas" / "kang2018_ifnb" / "cells_16samples.h5ad"
    pairs = public_data / "atlas" / "ligand_receptor" / "consensus.tsv"
    model = cc.find_programs(atlas, covariate="condition", ligand_receptor=pairs, **COLUMNS)
    top = model.analyses["communication"].head(10)
    assert {"CCL8", "CXCL10"} <= set(top.loc[top["sender"] == "CD14 Mono", "ligand"])
    assert set(top["high_in"]) == {"condition: stim"}
