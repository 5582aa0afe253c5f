import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.linalg import block_diag
from sklearn import metrics
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app
from cellchoir.weights.comparison import classifier
from cellchoir.weights.comparison.changes import Changes, _Linearization, compute_contrast

CONTENT = {"T/NK": 1, "Mφ": 3, "$5_$": 2}
FIRST, LAST, EVEN = np.array([[0.6, 0.25, 0.15], [0.15, 0.25, 0.6], [1 / 3] * 3])


def simulate_data(mean=EVEN, n=8, *, fold=1, skip=0, **options):
    """Draw from one tissue. Samples that are skipped make the rest new, under new names."""
    fractions = np.random.default_rng(skip).dirichlet(60 * mean, skip + n)
    options = {"n_genes": 400, "n_cells": 60, "platform_spread": 0.4, "content_spread": 0.05} | options
    data = cc.simulate.simulate_mixtures(content=CONTENT | {"Mφ": 3 * fold}, fractions=fractions, **options)
    return replace(data, bulk=data.bulk[skip:], cell_fractions=data.cell_fractions[skip:])


def replace_samples(weights, data, rows=slice(None)):
    return replace(weights, bulk=data.bulk[rows], fractions=data.cell_fractions[rows])


def build_groups(weights_by_group):
    return pd.concat(
        pd.DataFrame({"group": name}, index=inputs.bulk.index) for name, inputs in weights_by_group.items()
    )


@pytest.fixture(scope="module")
def weights_by_group():
    """Each group has its own reference, and the old one's macrophages are twice as large."""
    sets = {"young": simulate_data(), "old": simulate_data(fold=2, skip=8)}
    return {
        name: cc.cell_weights(data.reference[n::2].copy(), data.bulk, data.cell_fractions, cell_type="cell_type")
        for n, (name, data) in enumerate(sets.items())
    }


@pytest.fixture(scope="module")
def result(weights_by_group):
    return cc.compare_weights(weights_by_group, build_groups(weights_by_group))


def test_without_shared_errors_the_test_is_welchs():
    values = np.random.default_rng(0).normal(size=(12, 2))
    changes = Changes(values, np.zeros((12, 2, 3)), np.zeros((12, 2)))
    ratios = values[:, 0] - values[:, 1]
    expected = stats.ttest_ind(ratios[:5], ratios[5:], equal_var=False).pvalue
    assert compute_contrast(changes, (0, 1), np.arange(5), np.arange(5, 12)).p_value == pytest.approx(expected)


def test_the_scores_are_scikit_learns():
    truth, predicted = np.random.default_rng(0).integers([[3], [2]], size=(2, 40))
    expected = metrics.precision_recall_fscore_support(truth, predicted, average="macro", zero_division=0)[:3]
    assert classifier.score_predictions(truth, predicted) == pytest.approx(((truth == predicted).mean(), *expected))


def test_a_doubling_is_found_and_predicts_the_group(result):
    tests = result.tests.set_index(["numerator", "denominator"])
    planted = [("$5_$", "Mφ"), ("Mφ", "T/NK")]
    assert (tests.loc[planted, "p_adjusted"] < 0.001).all()
    np.testing.assert_allclose(tests.loc[[*planted, ("$5_$", "T/NK")], "effect"], [-1, 1, 0], atol=0.2)
    assert result.classifier["accuracy"].item() > 0.9
    assert "Mφ" in result.importances.iloc[0][["numerator", "denominator"]].tolist()


def test_effects_agree_with_the_ratios_and_lie_within_their_intervals(result):
    means = result.ratios.pivot_table("log2_ratio", ["numerator", "denominator"], "group")
    tests = result.tests.set_index(["numerator", "denominator"]).loc[means.index]
    np.testing.assert_allclose(tests["effect"], means["old"] - means["young"], atol=0.05)
    assert tests["effect"].between(tests["lower"], tests["upper"]).all()


def test_pairs_of_cells_give_a_planted_doubling_its_sign(weights_by_group):
    cells = weights_by_group["young"].cell_weights
    doubled = cells.assign(weight=cells["weight"] * np.where(cells["cell_type"] == "Mφ", 2, 1))
    inputs = weights_by_group | {"old": replace(weights_by_group["young"], cell_weights=doubled)}
    tests = cc.compare_weights(inputs, build_groups(inputs), replicates="cell-pairs", classify=False).tests
    np.testing.assert_allclose(tests["effect"], [-1, 0, 1], atol=1e-9)


@pytest.mark.parametrize(("means", "one_folder"), [((EVEN, EVEN), True), ((EVEN, EVEN), False), ((FIRST, LAST), False)])
def test_the_null_keeps_its_rate_and_the_classifier_is_at_chance(weights_by_group, means, one_folder):
    n = 8 * 25
    young, old = simulate_data(means[0], n), simulate_data(means[1], n, skip=n, bulk_depth=3e5)
    p_values, accuracies = [], []
    for rows in (slice(start, start + 8) for start in range(0, n, 8)):
        inputs = {
            "a": replace_samples(weights_by_group["young"], young, rows),
            "b": replace_samples(weights_by_group["old"], old, rows),
        }
        both = {key: pd.concat(getattr(entry, key) for entry in inputs.values()) for key in ("bulk", "fractions")}
        comparison = cc.compare_weights(replace(inputs["a"], **both) if one_folder else inputs, build_groups(inputs))
        p_values += list(comparison.tests["p_value"])
        accuracies.append(comparison.classifier["accuracy"].item())
    assert np.mean(np.less(p_values, 0.05)) < 0.12
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.06)


def test_held_out_rows_reach_neither_selection_nor_tuning(monkeypatch):
    seen, x, y = [], np.arange(12.0)[:, None], np.arange(12) % 2
    monkeypatch.setattr(classifier, "_tune_parameters", lambda x, *_: seen.append(set(x[:, 0])) or {})
    classifier.cross_validate(x, y, lambda rows: seen.append(set(rows)) or np.array([True]), np.random.default_rng(0))
    assert seen[::2] == seen[1::2]
    assert sorted(row for inputs in seen[::2] for row in set(range(12)) - inputs) == list(range(12))


def test_pairs_of_cells_find_changes_within_one_tissue_with_a_warning(weights_by_group):
    data = simulate_data(skip=8)
    replicate = cc.cell_weights(data.reference[1::2].copy(), data.bulk, data.cell_fractions, cell_type="cell_type")
    inputs = {"young": weights_by_group["young"], "again": replicate}
    comparison = cc.compare_weights(inputs, build_groups(inputs), replicates="cell-pairs", classify=False)
    assert comparison.tests["p_value"].min() < 0.01
    assert set(comparison.tests["n"]) == {2 * 30 * 30}
    assert "not independent" in comparison.findings()[1]


def test_names_may_repeat_between_directories(weights_by_group, result):
    old, names = weights_by_group["old"], weights_by_group["young"].bulk.index
    inputs = weights_by_group | {
        "old": replace(old, bulk=old.bulk.set_axis(names), fractions=old.fractions.set_axis(names))
    }
    groups = build_groups(inputs)
    pd.testing.assert_frame_equal(cc.compare_weights(inputs, groups, classify=False).tests, result.tests)
    renamed = dict(zip("ab", inputs.values(), strict=True))
    by_folder = groups.assign(folder=np.repeat(["a", "b"], 8))
    pd.testing.assert_frame_equal(cc.compare_weights(renamed, by_folder, classify=False).tests, result.tests)
    by_path = by_folder.assign(folder="runs/" + by_folder["folder"] + "/weights")
    pd.testing.assert_frame_equal(cc.compare_weights(renamed, by_path, classify=False).tests, result.tests)
    by_word = {f"heart_{name}": entry for name, entry in inputs.items()}
    pd.testing.assert_frame_equal(cc.compare_weights(by_word, groups, classify=False).tests, result.tests)
    with pytest.raises(cc.InputError, match="a column 'folder'"):
        cc.compare_weights(renamed, groups)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.reset_index(names="Sample")[["group", "Sample"]],
        lambda table: table.assign(organ=""),
        lambda table: table.assign(group=["Young", *table["group"][1:]]),
        lambda table: table.replace({"young": "-", "old": "+"}),
        lambda table: pd.concat([table, table]),
    ],
    ids=["group first", "empty column", "letter case", "minus and plus", "repeated rows"],
)
def test_tables_as_people_save_them(weights_by_group, result, change, tmp_path):
    table = change(build_groups(weights_by_group))
    table.to_csv(tmp_path / "groups.csv", index="Sample" not in table)
    tests = cc.compare_weights(weights_by_group, tmp_path / "groups.csv", classify=False).tests
    np.testing.assert_allclose(tests[["n", "effect"]], result.tests[["n", "effect"]])


def test_directories_that_differ_in_types_are_organs_and_pooling_is_stated(weights_by_group):
    heart, lung = weights_by_group.values()
    groups = build_groups(weights_by_group).assign(group=["a", "b"] * 8)
    assert "taken as one tissue" in cc.compare_weights(weights_by_group, groups, classify=False).findings()[1]
    tables = {key: getattr(lung, key).rename(index={"Mφ": "AT2"}) for key in ("weights", "profiles")}
    lung = replace(lung, **tables, fractions=lung.fractions.rename(columns={"Mφ": "AT2"}))
    comparison = cc.compare_weights({"heart": heart, "lung": lung}, groups, classify=False)
    assert set(comparison.tests["organ"]) == {"heart", "lung"}


def test_directories_of_the_same_animals_are_organs(weights_by_group):
    both = {key: pd.concat(getattr(entry, key) for entry in weights_by_group.values()) for key in ("bulk", "fractions")}
    organs = {
        "heart": replace(weights_by_group["young"], **both),
        "lung": replace_samples(weights_by_group["old"], simulate_data(n=16)),
    }
    comparison = cc.compare_weights(organs, build_groups(weights_by_group))
    assert set(comparison.tests.query("p_adjusted < 0.001")["organ"]) == {"heart"}
    assert list(comparison.classifier["organ"]) == ["heart", "lung", "all organs"]
    assert comparison.importances.query("model == 'all organs'")["organ"].iloc[0] == "heart"


def test_absent_types_small_groups_and_unmatched_samples_are_recorded(weights_by_group):
    old = weights_by_group["old"]
    inputs = weights_by_group | {"old": replace(old, fractions=old.fractions.assign(**{"T/NK": 0.0}))}
    groups = build_groups(inputs).rename(index={"sample1": "stray"})
    groups.iloc[1] = "lone"
    comparison = cc.compare_weights(inputs, groups)
    assert comparison.tests["p_value"].count() == 1
    assert {"sample1", "stray", "lone"} <= set(comparison.dropped["name"])
    assert np.isfinite(comparison.ratios["ratio"]).all()


def test_ratios_are_tested_without_the_extra(weights_by_group, result, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    comparison = cc.compare_weights(weights_by_group, build_groups(weights_by_group))
    pd.testing.assert_frame_equal(comparison.tests, result.tests)
    assert '".[ml]"' in comparison.findings()[-1]
    comparison.save(tmp_path / "out")
    cc.write_report(cc.load(tmp_path / "out"), tmp_path / "report.html")
    with pytest.raises(cc.InputError, match="no such classifier"):
        cc.pl.ratio_importances(comparison, ax=Figure().subplots())


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: table.rename(columns={"group": "age"}), {}, "column called 'group'"),
        (lambda table: table.add_prefix("x", axis="index"), {}, "none of its samples"),
        (lambda table: table.assign(group="one"), {}, "fewer than two groups"),
        (lambda table: table.iloc[7:], {}, "Nothing can be tested"),
        (lambda table: table.assign(group=["a", "b"] * 8), {"replicates": "cell-pairs"}, "one folder for each group"),
        (lambda table: table, {"replicates": "genes"}, "no replicates 'genes'"),
    ],
)
def test_input_errors_are_explained(weights_by_group, change, options, message):
    with pytest.raises(cc.InputError, match=message):
        cc.compare_weights(weights_by_group, change(build_groups(weights_by_group)), **options)


def test_the_command_writes_what_the_function_returns(weights_by_group, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, inputs in weights_by_group.items():
        inputs.save(name)
    build_groups(weights_by_group).to_csv("groups.csv")
    run = CliRunner().invoke(app, ["compare-weights", "young", "old", "--groups", "groups.csv", "--out", "out"])
    assert run.exit_code == 0, run.output
    for name, table in cc.load("out").tables().items():
        assert (tmp_path / "out" / f"{name}.tsv").exists()
        pd.testing.assert_frame_equal(table, result.tables()[name])


def test_the_reference_level_sets_the_baseline(weights_by_group, result):
    groups = build_groups(weights_by_group)
    named = cc.compare_weights(weights_by_group, groups, reference_level="group=old", classify=False).tests
    detected = cc.compare_weights(weights_by_group, groups.replace("old", "control"), classify=False).tests
    assert (set(named["baseline"]), set(detected["baseline"])) == ({"old"}, {"control"})
    np.testing.assert_allclose([named["effect"], detected["effect"]], [-result.tests["effect"]] * 2, atol=1e-4)
    for level, message in (("group=aged", "has the levels 'young', 'old'"), ("age=old", "group=LEVEL")):
        with pytest.raises(cc.InputError, match=message):
            cc.compare_weights(weights_by_group, groups, reference_level=level)


def test_pairs_of_cells_use_the_papers_weights_with_either_estimator(weights_by_group):
    data = simulate_data()
    paper = cc.cell_weights(
        data.reference[::2].copy(), data.bulk, data.cell_fractions, cell_type="cell_type", estimator="cells"
    )
    inputs = weights_by_group, weights_by_group | {"young": paper}
    tests = [
        cc.compare_weights(one, build_groups(one), replicates="cell-pairs", classify=False).tests for one in inputs
    ]
    pd.testing.assert_frame_equal(*tests)


def test_profiling_out_the_corrections_inverts_the_information_of_the_full_model():
    rng, (n, k, g) = np.random.default_rng(0), (5, 3, 20)
    slopes, precisions, scores = rng.random((n, k, g)), rng.uniform(1, 3, (n, g)), rng.normal(size=(n, k))
    linear = _Linearization(slopes, precisions, np.tile(2 * np.eye(k), (g, 1, 1)))
    # A row for each sample and gene, and a column for each d and then each e.
    blocks = np.einsum("skg,st->sgtk", slopes, np.eye(n)), np.einsum("skg,gh->sghk", slopes, np.eye(g))
    x = np.hstack([block.reshape(n * g, -1) for block in blocks])
    full = x.T * precisions.ravel() @ x + block_diag(*[linear.prior] * n, 2 * np.eye(g * k))
    np.testing.assert_allclose(
        linear.solve_scores(scores).ravel(), np.linalg.inv(full)[: n * k, : n * k] @ scores.ravel()
    )


def test_plots_show_the_ratios_and_importances(result):
    pair = result.tests.nsmallest(1, "p_value")[["numerator", "denominator"]]
    medians = result.ratios.merge(pair).groupby("group")["log2_ratio"].median()[["young", "old"]]
    image = cc.pl.ratio_heatmap(result, ax=Figure().subplots()).images[0].get_array()
    np.testing.assert_allclose(image[0], medians - medians.mean())
    assert pair["numerator"].item()[1:2] in cc.pl.ratios_by_group(result, figure=Figure()).axes[0].get_title()
    bars = cc.pl.ratio_importances(result, ax=Figure().subplots()).patches
    assert bars[0].get_width() == pytest.approx(100 * result.importances["share"].max())


def test_repeated_samples_of_a_donor_are_one_replicate(weights_by_group):
    data = simulate_data(n=6, content_spread=0.3)
    weights, groups = weights_by_group["young"], pd.DataFrame({"group": list("aaabbb")}, data.bulk.index)
    expected = cc.compare_weights(replace_samples(weights, data), groups, classify=False).tests
    rows, names = data.bulk.index.repeat(4), [f"library{n}" for n in range(24)]
    repeated = replace(
        weights, bulk=data.bulk.loc[rows].set_axis(names), fractions=data.cell_fractions.loc[rows].set_axis(names)
    )
    groups = groups.loc[rows].assign(Patient=rows).set_axis(names)
    actual = cc.compare_weights(repeated, groups, classify=False)
    assert actual.tests["n"].eq(6).all()
    np.testing.assert_allclose(actual.tests["p_value"], expected["p_value"], atol=0.05)
    assert "donors are the replicates" in repr(actual)
    assert cc.compare_weights(repeated, groups, donor="none", classify=False).tests["n"].eq(24).all()
    with pytest.raises(cc.InputError, match="different donors"):
        cc.compare_weights(repeated, groups, donor="group")


def test_the_classifier_holds_out_whole_donors():
    donors, training_sets = np.arange(18) // 3, []

    def record_training_rows(rows):
        training_sets.append(rows)
        return np.zeros(1, dtype=bool)

    classifier.cross_validate(np.zeros((18, 1)), donors % 2, record_training_rows, np.random.default_rng(0), donors)
    assert {count for rows in training_sets for count in np.bincount(donors[rows])} == {0, 3}


def test_one_row_of_fractions_for_both_groups_compares_total_rna(weights_by_group, result):
    inputs = {
        name: replace(weights, fractions=weights.fractions * 0 + EVEN) for name, weights in weights_by_group.items()
    }
    actual = cc.compare_weights(inputs, build_groups(inputs), classify=False)
    assert actual.tests["quantity"].eq("cells x content").all()
    assert actual.findings()[0].startswith("Compared ratios of total RNA")
    assert "The total RNA ratio of" in actual.findings()[1]
    assert result.tests["quantity"].eq("content").all()
