from dataclasses import replace
from functools import partial

import anndata
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import cellchoir as cc

simulate = partial(cc.simulate.simulate_mixtures, n_genes=800, n_cells=80, n_samples=8)
deconvolve = partial(cc.deconvolve, cell_type="cell_type")


def compute_rmse(result, data):
    return cc.score_fractions(result, data.cell_fractions).rmse


def assert_valid_result(result):
    for fractions in (result.fractions, result.rna_fractions):
        np.testing.assert_allclose(fractions.sum(axis="columns", skipna=False), 1)
    estimates = result.fractions.to_numpy().ravel()
    assert result.intervals["lower"].between(0, estimates).all()
    assert result.intervals["upper"].between(estimates, 1).all()
    assert result.diagnostics.notna().all(axis=None)


@pytest.fixture(scope="module")
def data():
    return simulate(platform_spread=0.5)


@pytest.fixture(scope="module")
def result(data):
    return deconvolve(data.reference, data.bulk)


@pytest.fixture(scope="module")
def hidden():
    return simulate(equal_depth=True, platform_spread=0.5)


@pytest.fixture(scope="module")
def weights():
    one = simulate(equal_depth=True, platform_spread=0.5, fractions=[[0.2, 0.3, 0.25, 0.25]])
    return cc.cell_weights(one.reference, one.bulk, one.cell_fractions, cell_type="cell_type")


def test_cells_and_rna_are_recovered_on_one_platform():
    data = simulate()
    result = deconvolve(data.reference, data.bulk)
    assert compute_rmse(result, data) < 0.02  # Donors differ, and 80 cells give a type's content only to about 3%.
    np.testing.assert_allclose(result.rna_fractions, data.rna_fractions, atol=0.02)
    assert result.diagnostics["unexplained"].max() < 0.01


def test_the_reference_s_own_profiles_come_back_exactly(data):
    profiles = data.reference.to_df().groupby(data.reference.obs["cell_type"].to_numpy()).mean()
    result = deconvolve(data.reference, data.cell_fractions @ profiles)
    assert compute_rmse(result, data) < 0.002


def test_recovers_and_covers_across_platforms(data, result):
    assert_valid_result(result)
    assert compute_rmse(result, data) < 0.04
    assert cc.score_fractions(result, data.cell_fractions).coverage >= 0.8


@pytest.mark.parametrize(("platform_spread", "minimum"), [(0, 0.98), (0.5, 0.93)])
def test_a_pure_sample_comes_back_pure(platform_spread, minimum):
    data = simulate(fractions=np.eye(4), platform_spread=platform_spread)
    assert np.diag(deconvolve(data.reference, data.bulk).rna_fractions).min() > minimum


def test_a_shallow_sample():
    data = simulate(bulk_depth=2000)
    assert compute_rmse(deconvolve(data.reference, data.bulk), data) < 0.06


def test_weights_reveal_hidden_content(hidden, weights, tmp_path):
    uncalibrated = deconvolve(hidden.reference, hidden.bulk)
    assert compute_rmse(uncalibrated, hidden) > 0.08
    assert uncalibrated.cell_fractions is None
    weights.save(tmp_path / "weights")
    result = deconvolve(hidden.reference, hidden.bulk, weights=tmp_path / "weights")
    assert compute_rmse(result, hidden) < 0.04
    assert result.content_source == "taken from the weights"


def test_weights_are_matched_by_label(hidden, weights):
    reference, names = hidden.reference.copy(), {"type1": "z", "type2": "y", "type3": "x", "type4": "w"}
    reference.obs["cell_type"] = reference.obs["cell_type"].map(names)
    with pytest.raises(cc.InputError, match=r"weights lack the reference's 'w'.*they have 'type1'"):
        deconvolve(reference, hidden.bulk, weights=weights)
    renamed = deconvolve(reference, hidden.bulk, weights=weights, label_map=names).cell_fractions
    expected = deconvolve(hidden.reference, hidden.bulk, weights=weights).cell_fractions.rename(columns=names)
    assert_frame_equal(renamed, expected, check_like=True, atol=1e-4)
    backwards = deconvolve(reference, hidden.bulk, weights=weights, label_map={new: old for old, new in names.items()})
    assert_frame_equal(backwards.cell_fractions, renamed)
    assert not any("map was not used" in note for note in backwards.notes)
    assert "map was not used" in deconvolve(reference, hidden.bulk, label_map=names).notes[-1]


def test_a_weight_that_is_not_identified_is_shrunk_to_the_reference(data, weights):
    table = weights.weights.copy()
    table.loc["type2", ["weight", "calibration_span", "identified"]] = 20, 1e6, False
    result = deconvolve(data.reference, data.bulk, weights=replace(weights, weights=table.assign(code="")))
    assert result.content.loc["type1", "content"] > 4 * result.content.loc["type2", "content"]
    assert "not identified ('type2')" in repr(result)


def test_gene_lengths_undo_a_length_bias():
    data = simulate()
    is_long = data.profiles.loc["type1"] > 3 * data.profiles.iloc[1:].max()
    lengths = (1000 + 4000 * is_long) * np.random.default_rng(0).lognormal(0, 0.6, len(is_long))
    bulk = (data.bulk * lengths / 1000).round()
    assert compute_rmse(deconvolve(data.reference, bulk), data) > 0.04
    assert compute_rmse(deconvolve(data.reference, bulk, gene_lengths=lengths[::-1]), data) < 0.02
    assert compute_rmse(deconvolve(data.reference, data.bulk, gene_lengths=lengths), data) < 0.02


def test_per_sample_fit_ignores_the_other_samples_and_the_scale(data):
    together = deconvolve(data.reference, data.bulk, per_sample=True)
    alone = deconvolve(data.reference, data.bulk.iloc[3] * 0.137, per_sample=True)
    assert_valid_result(together)
    assert_frame_equal(alone.cell_fractions, together.cell_fractions.iloc[[3]], rtol=0, atol=1e-5)
    assert together.cohort_effects is None


def test_one_sample_is_its_own_cohort(data):
    alone = deconvolve(data.reference, data.bulk.iloc[3])
    assert_valid_result(alone)
    assert compute_rmse(alone, data) < 0.04


def test_the_cohort_sharpens_differences_between_samples():
    data = simulate(platform_spread=1.0, n_samples=20)

    def compute_error_of_differences(**options):
        errors = deconvolve(data.reference, data.bulk, **options).cell_fractions - data.cell_fractions
        return errors.std().mean()

    assert compute_error_of_differences() < 0.8 * compute_error_of_differences(per_sample=True)


def test_saved_cohort_effects_score_later_samples_alike(hidden, tmp_path):
    cohort = deconvolve(hidden.reference, hidden.bulk, known_fractions=hidden.cell_fractions[:3])
    cohort.save(tmp_path / "cohort")
    later = deconvolve(hidden.reference, hidden.bulk.iloc[[5], ::-1], cohort_effects=tmp_path / "cohort")
    assert_frame_equal(later.cell_fractions, cohort.cell_fractions.iloc[[5]], rtol=0, atol=1e-5)
    np.testing.assert_allclose(later.intervals["upper"], cohort.intervals["upper"][20:24], atol=1e-5)
    with pytest.raises(cc.InputError, match="another reference"):
        deconvolve(hidden.reference[1:].copy(), hidden.bulk, cohort_effects=cohort)
    with pytest.raises(cc.InputError, match="marker genes of cohort_effects"):
        deconvolve(hidden.reference, hidden.bulk.iloc[:, :200], cohort_effects=cohort)
    with pytest.raises(cc.InputError, match="no cohort effects"):
        deconvolve(hidden.reference, hidden.bulk, cohort_effects=replace(cohort, cohort_effects=None))


def test_a_large_cohort_does_not_depend_on_the_order_of_its_samples():
    data = simulate(n_samples=70, n_genes=300, platform_spread=0.5)
    forward, backward = (deconvolve(data.reference, bulk).cell_fractions for bulk in (data.bulk, data.bulk[::-1]))
    assert_frame_equal(backward[::-1], forward, rtol=0, atol=1e-5)


def test_a_type_that_one_sample_of_a_large_cohort_holds_is_estimated():
    fractions = np.random.default_rng(0).dirichlet([3, 3, 3, 3], 200) * [0, 1, 1, 1]
    fractions[0] = [0.15, 0.25, 0.3, 0.3]
    data = simulate(fractions=fractions, content=[2, 1, 1, 2], n_genes=400, marker_fold=300, platform_spread=0.3)
    # Ambient RNA puts the first type's markers into the reference's other cells, which the bulk does not show.
    ambient = np.random.default_rng(0).poisson(30 * data.profiles.iloc[0], data.reference.shape)
    reference = anndata.AnnData(data.reference.X.toarray() + ambient, data.reference.obs, data.reference.var)
    assert deconvolve(reference, data.bulk).cell_fractions.iloc[0, 0] == pytest.approx(0.15, abs=0.07)


def test_microarray_background_and_compression_are_undone(data, result):
    cpm = data.bulk.div(data.bulk.sum(axis="columns"), axis="index") * 1e6
    array = deconvolve(data.reference, 20 + cpm**0.7)
    assert array.diagnostics["microarray"].all()
    assert not result.diagnostics["microarray"].any()
    assert compute_rmse(array, data) < 0.04


def test_order_does_not_matter_and_inputs_are_unchanged(data, result):
    reference, bulk = data.reference[::-1, ::-1].copy(), data.bulk.sample(frac=1, axis="columns", random_state=0)[::-1]
    before = reference.copy(), bulk.copy()
    shuffled = deconvolve(reference, bulk, donor="donor")
    assert_frame_equal(shuffled.cell_fractions[::-1], result.cell_fractions, rtol=0, atol=1e-6)
    assert_frame_equal(bulk, before[1])
    assert_frame_equal(reference.obs, before[0].obs)
    assert (reference.X != before[0].X).nnz == 0


def test_a_missing_type_shows_as_unexplained():
    data = simulate(fractions=[[0, 0.3, 0.3, 0.4], [0.3, 0.2, 0.2, 0.3]], marker_fold=100)
    result = deconvolve(data.reference[data.reference.obs["cell_type"] != "type1"].copy(), data.bulk)
    assert result.diagnostics["unexplained"].iloc[0] < 0.01
    assert result.diagnostics["unexplained"].iloc[1] > 0.2
    assert "of the RNA of 'sample2' is unexplained, led by gene" in repr(result)


def test_foreign_rna_and_another_tissue_are_flagged_first():
    data = simulate(fractions=[[0, 0.3, 0.3, 0.4], [0.7, 0.1, 0.1, 0.1]], platform_spread=0.5)
    bulk = pd.concat([data.bulk, simulate(seed=1).bulk[:1].set_axis(["other"])])
    result = deconvolve(data.reference[data.reference.obs["cell_type"] != "type1"].copy(), bulk)
    assert result.diagnostics["flagged"].tolist() == [False, True, True]
    assert result.findings()[0].startswith("The reference does not fit 2 of 3 samples")


def test_unmeasured_genes_are_not_taken_for_zeros(data):
    profiles = cc.pseudobulk(data.reference, sample="donor", cell_type="cell_type")
    profiles.varm["measured"] = pd.DataFrame(True, profiles.var_names, data.profiles.index)
    profiles.varm["measured"].iloc[::3, 0] = False
    profiles.X[(profiles.obs["cell_type"] == "type1").to_numpy(), ::3] = 0
    result = deconvolve(profiles, data.bulk)
    assert compute_rmse(result, data) < 0.05
    assert result.dropped["reason"].str.startswith("not measured").sum() == 267


@pytest.mark.parametrize("n_others", [0, 3])
def test_identical_types_are_flagged_and_split_evenly(data, n_others):
    kept = data.reference[data.reference.obs["cell_type"].cat.codes <= n_others]
    twin = kept[kept.obs["cell_type"] == "type1"].copy()
    twin.obs["cell_type"] = "twin"
    result = deconvolve(anndata.concat([kept, twin], index_unique="-"), data.bulk)
    assert_valid_result(result)
    np.testing.assert_allclose(result.fractions["twin"], result.fractions["type1"], atol=1e-3)
    assert (result.diagnostics["too_alike"] == "twin ~ type1").all()
    if n_others:
        sums, truth = result.sum_intervals.set_index("sample"), data.cell_fractions["type1"]
        assert set(sums["cell_types"]) == {"twin + type1"}
        np.testing.assert_allclose(sums["fraction"], truth, atol=0.06)
        assert truth.between(sums["lower"], sums["upper"]).all()
        single = result.intervals.query("cell_type == 'twin'").set_index("sample")
        assert (single["lower"] < sums["lower"] / 2).all()


@pytest.mark.parametrize("rows", [slice(80), slice(81), slice(None, None, 80)], ids=["one type", "one cell", "all one"])
def test_tiny_references(data, rows):
    reference = data.reference[rows].copy()
    reference.obs["donor"] = "only"
    assert_valid_result(deconvolve(reference, data.bulk, donor="donor"))


def test_empty_and_nearly_empty_samples(data):
    bulk = data.bulk.copy()
    bulk.iloc[:2] = 0
    bulk.iloc[1, 5] = 1
    result = deconvolve(data.reference, bulk)
    assert_valid_result(result)
    assert result.cell_fractions.index.tolist() == bulk.index[1:].tolist()
    assert "Samples left out: 'sample1'" in repr(result)
    assert result.diagnostics["flagged"].tolist() == [True] + [False] * 6


def test_saves_and_loads(result, tmp_path):
    expression = anndata.AnnData(np.ones((2, 3)))
    replace(result, expression=expression).save(tmp_path / "out")
    loaded = cc.load(tmp_path / "out")
    for name in ("cell_fractions", "rna_fractions", "intervals", "diagnostics", "content", "type_pairs"):
        assert_frame_equal(getattr(loaded, name), getattr(result, name))
    assert loaded.findings() == result.findings()
    assert loaded.expression.shape == (2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "no method 'best'. Set method to one of 'choir'"),
        ({"method": "vscrnaseq"}, "needs weights"),
        ({"draws": 10}, "draws is an option of method 'vscrnaseq', not of 'choir'"),
        ({"cell_type": None}, "Set cell_type.*'cell_type'"),
        ({"method": "dwls", "per_sample": True}, "per_sample is an option of method 'choir'"),
        ({"content": "equal", "weights": "directory"}, "content replaces 'weights'"),
        ({"cell_type": "celltype"}, "Did you mean 'cell_type'"),
        ({"weights": {"type1": 2}}, "A dict is not a CellWeights. Give the directory"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(cc.InputError, match=message):
        deconvolve(data.reference, data.bulk, **options)
