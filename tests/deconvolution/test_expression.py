import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad
from scipy import stats

import cellchoir as cc
from cellchoir.deconvolution import expression
from cellchoir.deconvolution.method import ProblemOptions
from cellchoir.design.options import DesignOptions
from cellchoir.design.specification import Design
from cellchoir.io.single_cell.atlas import AtlasOptions
from cellchoir.stats.type_expression import fit_type_effects

TYPES, GENE_COUNT = ["B", "Mφ", "T/NK"], 600
GENES = pd.Index([f"gene{n}" for n in range(GENE_COUNT)])


def draw_profiles(rng, count):
    """Return samples x types x genes. Gene g is specific to type g % 6, if there is one."""
    means = np.random.default_rng(0).lognormal(0, 0.7, GENE_COUNT) * np.ones((3, 1))
    means *= np.where(np.arange(GENE_COUNT) % 6 > 2, 1, np.where(np.arange(GENE_COUNT) % 6 == [[0], [1], [2]], 3, 0.05))
    return means * rng.lognormal(0, 0.2, (count, 3, GENE_COUNT)) * rng.lognormal(0, 0.1, (count, 1, GENE_COUNT))


def build_problem(profiles, amounts, donor="donor"):
    """Return the problem of mixtures of `profiles`, with a reference of 12 other donors, and their RNA fractions."""
    rng = np.random.default_rng(1)
    obs = pd.MultiIndex.from_product([list("abcdefghijkl"), TYPES], names=["donor", "cell_type"]).to_frame(index=False)
    counts = rng.poisson(500 * draw_profiles(rng, 12)).reshape(len(obs), -1)
    reference = AnnData(counts, obs.assign(n_cells=100).rename(index=str), pd.DataFrame(index=GENES))
    parts = amounts[:, :, None] * profiles
    bulk = pd.DataFrame(rng.poisson(3000 * parts.sum(axis=1)), columns=GENES).rename(index="s{}".format)
    options = ProblemOptions(cell_type="cell_type", donor=donor)
    with AtlasOptions().open(reference) as cells:
        problem = options.build_problem(cells, options.read_bulk(cells, bulk))
    return problem, pd.DataFrame(parts.sum(axis=2) / parts.sum(axis=(1, 2))[:, None], bulk.index, TYPES)


def run_tests(problem, rna, samples, **options):
    design = Design.from_samples(pd.DataFrame(samples, rna.index), DesignOptions(**options))
    tests = expression.compute_expression_tests(problem, rna, design)
    return tests.assign(gene_index=GENES.get_indexer(tests["gene"]))


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(2)
    profiles = draw_profiles(rng, 30)
    return profiles, *build_problem(profiles, rng.dirichlet([3, 3, 3], 30))


def test_layers_beat_both_baselines_and_the_reliability_predicts_their_accuracy(cohort, tmp_path):
    profiles, problem, rna = cohort
    expression.estimate_expression(problem, rna).write_h5ad(tmp_path / "expression.h5ad")
    result = read_h5ad(tmp_path / "expression.h5ad")
    layers = np.stack([result.layers[key] for key in ("B", "Mφ", "T%2FNK")], axis=1)
    np.testing.assert_allclose(layers.sum(axis=2), 1e6, rtol=1e-4)
    truth = np.log(profiles / profiles.sum(axis=2, keepdims=True))
    ratios = result.X / (rna.to_numpy() @ problem.reference.profiles)
    model, bulk, ratio = (
        stats.pearsonr(np.broadcast_to(np.log(values, dtype=float), truth.shape), truth).statistic
        for values in (layers, result.X[:, None], ratios[:, None])
    )
    assert model.mean() > ratio.mean() > bulk.mean()
    reliability = result.varm["reliability"].to_numpy().T
    assert reliability.mean() == pytest.approx(model.mean(), abs=0.06)
    assert np.corrcoef(reliability.ravel(), model.ravel())[0, 1] > 0.5
    assert "On held-out donors" in expression.describe_expression(result, None)[0]


def test_one_sample_and_no_donors_give_expression_without_reliability(cohort):
    problem, rna = build_problem(cohort[0][:1], np.array([[0.5, 0.5, 0]]), donor=None)
    result = expression.estimate_expression(problem, rna)
    assert all(np.isfinite(layer).all() for layer in result.layers.values())
    assert result.varm["reliability"].isna().all(axis=None)
    assert "not validated" in expression.describe_expression(result, None)[0]


def test_too_many_values_are_refused(cohort, monkeypatch):
    monkeypatch.setattr(expression, "MAX_VALUE_COUNT", 1000)
    with pytest.raises(cc.InputError, match="54,000 values"):
        expression.estimate_expression(*cohort[1:])


def test_a_change_is_found_in_its_type_only_although_composition_changes_too():
    rng, is_case = np.random.default_rng(3), np.arange(30) % 2 == 1
    profiles, amounts = draw_profiles(rng, 30), rng.dirichlet([8, 8, 8], 30)
    profiles[is_case, 0, :90] *= 3
    amounts[is_case, 1] *= 2
    problem, rna = build_problem(profiles, amounts)
    rna["Mφ"] *= np.where(is_case, 0.8, 1)  # The change in composition is underestimated.
    tests = run_tests(problem, rna, {"group": np.where(is_case, "case", "control")}, covariate="group")
    assert (set(tests["level"]), set(tests["baseline"])) == ({"case"}, {"control"})
    is_changed = (tests["gene_index"] < 90) & (tests["cell_type"] == "B")
    markers = tests[is_changed & (tests["rna_share"] > 0.8)]
    assert (markers["p_adjusted"] < 0.05).mean() > 0.8
    assert markers["effect"].median() == pytest.approx(np.log2(3), abs=0.2)
    assert (tests.loc[~is_changed, "p_value"] < 0.05).mean() < 0.07
    assert (tests.loc[~is_changed & (tests["gene_index"] < 90), "p_value"] < 0.05).mean() < 0.1


@pytest.mark.parametrize("groups", [np.arange(30) // 15, np.arange(30) % 3], ids=["between donors", "within donors"])
def test_repeated_samples_keep_the_level(groups):
    rng = np.random.default_rng(4)
    profiles = np.repeat(draw_profiles(rng, 10), 3, axis=0) * rng.lognormal(0, 0.05, (30, 3, GENE_COUNT))
    samples = {"group": np.array(list("xyz"))[groups], "donor": [f"d{n // 3}" for n in range(30)]}
    tests = run_tests(*build_problem(profiles, rng.dirichlet([20, 20, 20], 30)), samples, covariate="group")
    assert 0.005 < (tests.loc[tests["rna_share"] > 0.8, "p_value"] < 0.05).mean() < 0.085


def test_with_one_type_the_test_is_students():
    rng, tested = np.random.default_rng(5), np.repeat([0.0, 1.0], 20)
    residuals = rng.normal(0, 0.1, (40, 50)) + 0.05 * tested[:, None]
    contrasts = np.linalg.svd(np.ones((1, 40)))[2][1:]
    found = fit_type_effects(residuals, np.ones((40, 1)), np.ones((1, 50)), tested, contrasts)
    expected = stats.ttest_ind(residuals[20:], residuals[:20])
    np.testing.assert_allclose(found.effects[0], residuals[20:].mean(axis=0) - residuals[:20].mean(axis=0))
    np.testing.assert_allclose(found.p_values[0], expected.pvalue, rtol=0.01)
