import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from matplotlib.figure import Figure
from sklearn.metrics import silhouette_samples
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app

GENES = pd.Index([f"G{g}" for g in range(300)])
SETS = pd.DataFrame({"source": "up", "target": GENES[:20], "weight": np.linspace(0.5, 1.5, 20)})


def make_study(seed, *, n=20, shift=0.4, prefix="S"):
    rng = np.random.default_rng(seed)
    obs = pd.DataFrame({"condition": ["healthy", "disease"] * (n // 2)}, [f"{prefix}{i}" for i in range(n)])
    logs = rng.uniform(4, 10, len(GENES)) + rng.normal(0, 0.5, (n, len(GENES)))
    logs[1::2, :20] += shift
    return AnnData(logs, obs, pd.DataFrame(index=GENES))


@pytest.fixture(scope="module")
def new_counts(planted):
    return planted.atlas.to_df().groupby(planted.atlas.obs["sample"].astype("str")).sum().iloc[20:]


def test_scores_are_shuffle_z_scores_of_scaled_genes(compute_permutation_score):
    logs = make_study(0).to_df()
    weights = SETS.set_index("target")["weight"].reindex(GENES, fill_value=0).to_numpy()
    expected = compute_permutation_score(((logs - logs.mean()) / logs.std()).to_numpy(), weights)
    np.testing.assert_allclose(cc.map_bulk(SETS, logs).scores["up"], expected, atol=0.12)


def test_new_samples_score_as_their_planted_program_in_every_cell_type(planted, model, new_counts):
    fitted = model.scores.corrwith(planted.scores["Program1"])
    factor = fitted.abs().idxmax()
    scores = cc.map_bulk(model, new_counts).scores
    assert list(scores.columns[: model.scores.shape[1]]) == list(model.scores)
    factor_scores = scores[[factor, *(f"{factor}:{name}" for name in model.cell_types)]]
    # The factor may be a mixture of planted programs.
    mixture = np.linalg.lstsq(planted.scores.assign(level=1).loc[model.scores.index], model.scores[factor])[0]
    assert (factor_scores.corrwith(planted.scores @ mixture[:-1]) > 0.85).all()


def test_depth_scale_order_and_gene_names_have_little_effect(model, new_counts):
    expected = cc.map_bulk(model, new_counts).scores
    cpm = new_counts.div(new_counts.sum(axis="columns"), axis="index") * 1e6
    for form in (cpm, np.log2(cpm + 1), new_counts.mul(np.arange(1, 21), axis="index")):
        assert cc.map_bulk(model, form).scores.corrwith(expected).min() > 0.98
    # Each signature gene is split over two ids, which meet its symbol through an annotation column.
    moved = new_counts[cc.signatures(model)["target"].unique()] // 2
    halves = np.hstack([new_counts.sub(moved, fill_value=0)[new_counts.columns], moved])
    var = pd.DataFrame({"symbol": [*new_counts, *moved]}).rename(index=lambda number: str(number + 1000))
    split = AnnData(halves, new_counts[[]], var)[::-1, ::-1].copy()
    pd.testing.assert_frame_equal(cc.map_bulk(model, split).scores.loc[expected.index], expected, atol=1e-6)


def test_a_models_table_of_signatures_scores_as_the_model(model, new_counts, tmp_path):
    cc.signatures(model).to_csv(tmp_path / "signatures.tsv", sep="\t", index=False)
    expected = cc.map_bulk(model, new_counts).scores
    pd.testing.assert_frame_equal(
        cc.map_bulk(tmp_path / "signatures.tsv", new_counts).scores, expected, check_like=True
    )


def test_studies_are_scaled_apart_and_combined():
    first, second = make_study(1), make_study(2)
    before = second.X.copy()
    result = cc.map_bulk(SETS, {"a": first, "b": second}, covariate="condition")
    np.testing.assert_array_equal(second.X, before)
    np.testing.assert_allclose(result.scores.loc["b:" + second.obs_names], cc.map_bulk(SETS, second).scores)
    tests = result.tests.set_index("study")
    assert tests[["level", "baseline", "n"]].loc["combined"].tolist() == ["disease", "healthy", 40]
    assert tests.loc[["a", "b"], "effect"].min() < tests.loc["combined", "effect"] < tests["effect"].max()
    assert (tests["p_adjusted"] < [1e-3, 1e-3, 0.05]).all()


def test_a_column_of_studies_equals_separate_files():
    parts = {"a": make_study(1, prefix="A"), "b": make_study(2, prefix="B")}
    table = pd.concat([part.obs.assign(cohort=name) for name, part in parts.items()])
    joined = pd.concat([part.to_df() for part in parts.values()]).sample(frac=1, random_state=0)
    result = cc.map_bulk(SETS, joined, metadata=table, study="cohort", covariate="condition")
    assert list(result.scores.index) == list(joined.index)
    pd.testing.assert_frame_equal(result.tests, cc.map_bulk(SETS, parts, covariate="condition").tests)


def test_files_of_one_sample_each_are_one_study(new_counts, model, tmp_path):
    paths = [tmp_path / f"{name}.tsv" for name in new_counts.index[:4]]
    for path in paths:
        new_counts.loc[path.stem].rename("count").rename_axis("gene").to_csv(path, sep="\t")
    pd.testing.assert_frame_equal(cc.map_bulk(model, paths).scores, cc.map_bulk(model, new_counts[:4]).scores)


def test_omissions_are_recorded(new_counts):
    counts = new_counts.copy()
    counts.iloc[0], counts.iloc[1, 5:] = 0, 0
    sets = pd.DataFrame({"source": ["big"] * 9 + ["tiny"] * 2, "target": [*counts.columns[:10], "ABSENT"]})
    result = cc.map_bulk(sets, counts)
    assert list(result.scores) == ["big"]
    assert {*counts.index[:2], "tiny", "ABSENT"} <= set(result.dropped["name"])


def test_groups_of_three_can_be_significant():
    tests = cc.map_bulk(SETS, make_study(0, n=6, shift=3), covariate="condition").tests
    assert tests["p_value"].max() < 0.05


def test_long_names_that_start_alike_stay_apart_in_the_heatmap():
    names = [f"a cohort of failing hearts from the {region}" for region in ("north", "south")]
    ax = cc.pl.bulk_scores(
        cc.map_bulk(SETS, dict(zip(names, map(make_study, (1, 2)), strict=True))), ax=Figure().subplots()
    )
    assert [label.get_text()[-5:] for label in ax.child_axes[0].get_xticklabels()] == ["north", "south"]


def test_input_errors_name_their_cause(tmp_path):
    data = make_study(0)
    with pytest.raises(cc.InputError, match="a single bulk sample cannot be scored"):
        cc.map_bulk(SETS, data[:1].copy())
    with pytest.raises(cc.InputError, match="cannot be tested within any study"):
        cc.map_bulk(SETS, [data[::2].copy(), data[1::2].copy()], covariate="condition")
    with pytest.raises(cc.InputError, match="Did you mean 'condition'"):
        cc.map_bulk(SETS, data, covariate="conditon")
    with pytest.raises(cc.InputError, match="--gene-map"):
        cc.map_bulk(SETS, data.to_df().add_prefix("x"))
    with pytest.raises(cc.InputError, match="does not exist"):
        cc.map_bulk(tmp_path / "model", data)


def test_command_writes_what_load_restores(planted, model, new_counts, tmp_path):
    model.save(tmp_path / "model")
    paths = [tmp_path / "$5_$.tsv", tmp_path / "<b>.tsv"]
    for path, part in zip(paths, (new_counts[:10], new_counts[10:]), strict=True):
        part.T.to_csv(path, sep="\t")
    planted.atlas.obs.groupby("sample")[["condition", "age"]].first().to_csv(table := tmp_path / "samples.csv")
    arguments = [
        "map-bulk",
        tmp_path / "model",
        *paths,
        "--metadata",
        table,
        "--covariate=condition",
        "--covariate=age",
    ]
    run = CliRunner().invoke(app, [*map(str, arguments), "--out", str(tmp_path / "out")], catch_exceptions=False)
    assert run.exit_code == 0, run.output
    expected = cc.map_bulk(model, paths, metadata=table, covariate=["condition", "age"])
    loaded = cc.load(tmp_path / "out")
    pd.testing.assert_frame_equal(loaded.tests, expected.tests)
    assert loaded.findings() == expected.findings()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out/scores.tsv", sep="\t", index_col=0), expected.scores)
    assert loaded.findings()[1].startswith("Whole programs against condition")
    assert "Factor1 by cell type" in (tmp_path / "out/report.html").read_text()


def test_formulas_confounders_and_unmatched_samples_reach_the_result(tmp_path):
    data, rng = make_study(0, n=40, shift=1), np.random.default_rng(0)
    batches = np.where(np.arange(40) < 38, data.obs["condition"].map({"healthy": "x", "disease": "y"}), "x")
    table = pd.DataFrame({"batch": batches, "day": rng.uniform(0, 20, 40), "died": [0, 1, 1, 1] * 10}, data.obs_names)
    result = cc.map_bulk(SETS, data, metadata=table[1:], formula="condition * bs(day, df=3)")
    assert result.tests["p_specificity"].notna().all()
    assert "1 sample has no row in the metadata" in repr(result)
    assert {"coefficients", "screen", "confounders"} <= set(result.tables())
    cc.write_report(result, tmp_path / "report.html")
    assert cc.map_bulk(SETS, data, metadata=table, survival="day,died").tests["p_specificity"].notna().item()
    data.X[:, :20] += (batches == "y")[:, None] - (data.obs["condition"] == "disease").to_numpy()[:, None] * 1.0
    assert cc.map_bulk(SETS, data, metadata=table, covariate="condition").tests["confounded_with"].item() == "batch"


def test_the_forest_plot_shows_each_effect():
    result = cc.map_bulk(SETS, {"a": make_study(1), "b": make_study(2)}, covariate="condition")
    ax = cc.pl.bulk_effects(result, ax=Figure().subplots())
    drawn = [x for line in ax.lines[1:] for x in line.get_xdata()]
    np.testing.assert_allclose(drawn, result.tests["effect"])
    assert "in 2 of 2" in repr(result)


def test_scores_are_compared_with_composition_over_pooled_studies(tmp_path):
    studies, rng = {"a": make_study(1, shift=1), "b": make_study(2, shift=1)}, np.random.default_rng(0)
    sets = SETS.assign(cell_type=["B", "T"] * 10)
    fractions = [pd.DataFrame(rng.dirichlet([5, 5, 5], 20), s.obs_names, ["B", "T", "NK"]) for s in studies.values()]
    result = cc.map_bulk(sets, studies, covariate="condition", fractions=fractions)

    widths, labels = result.silhouettes.groupby("embedding")["silhouette"], result.samples["condition"]
    logs, scores = np.log(pd.concat(fractions) + 1e-3), result.scores[["up:B", "up:T"]]
    for name, table in {"composition": logs.sub(logs.mean(axis=1), axis=0), "up": scores / scores.std()}.items():
        np.testing.assert_allclose(widths.get_group(name), silhouette_samples(table, labels), atol=1e-6)
    assert (result.silhouette_tests["effect"] > 0.5).all()
    assert "the scores of 'up' separate" in repr(result)
    ax = cc.pl.bulk_silhouettes(result, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_xticklabels()] == ["composition", "up"]
    result.save(tmp_path / "out")
    pd.testing.assert_frame_equal(cc.load(tmp_path / "out").silhouettes, result.silhouettes)
    with pytest.raises(cc.InputError, match="only fractions or percentages"):
        cc.map_bulk(sets, studies["a"], covariate="condition", fractions=fractions[0].assign(age=3))


def test_the_interferon_program_separates_covid_blood(public_data):
    cells = public_data / "atlas/kang2018_ifnb/cells_16samples.h5ad"
    model = cc.fit_programs(cc.build_views(cc.pseudobulk(cells, sample="sample", cell_type="cell_type")))
    actual = cc.associate(model, "condition").sort_values("p_value").iloc[0]
    tests = cc.map_bulk(model, public_data / "atlas/covid_blood_bulk/bulk.h5ad", covariate="condition").tests
    auroc = tests.set_index("signature").loc[actual["factor"], "auroc"]
    assert (auroc if actual["high_in"] == "stim" else 1 - auroc) >= 0.8
