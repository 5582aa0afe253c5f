import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cellchoir.errors import InputError
from cellchoir.stats.quasi_likelihood import fit_quasi_likelihood


def run_quasi_likelihood_test(counts, design, *, contrast, library_sizes):
    return fit_quasi_likelihood(counts, design, library_sizes=library_sizes).test(contrast)


def build_design(*factors):
    columns = [np.eye(max(codes) + 1)[codes, 1:] for codes in map(np.asarray, factors)]
    return np.column_stack([np.ones(len(factors[0])), *columns])


def run_last_column_test(counts, design, library_sizes):
    return run_quasi_likelihood_test(counts, design, contrast=np.eye(design.shape[1])[-1], library_sizes=library_sizes)


def assert_matches_edger(result, genes, name, jaccard):
    # Where an outlier makes the likelihood flat, edgeR stops short of the maximum; with a smaller tol it agrees.
    assert np.corrcoef(result.log2_fold_change, genes[f"{name}.logFC"])[0, 1] > 0.9999
    assert np.quantile(np.abs(result.log2_fold_change - genes[f"{name}.logFC"]), 0.95) < 0.01
    np.testing.assert_allclose(result.log_cpm, genes[f"{name}.logCPM"], atol=1e-3)
    np.testing.assert_allclose(result.f_statistic, genes[f"{name}.F"], rtol=0.02, atol=0.01)
    expected = genes[f"{name}.PValue"].to_numpy()
    np.testing.assert_allclose(np.log(result.p_value), np.log(expected), rtol=0.02, atol=0.02)
    assert jaccard(*(stats.false_discovery_control(p) < 0.05 for p in (result.p_value, expected))) >= 0.98


@pytest.mark.parametrize(("name", "terms"), [("plain", []), ("paired", ["donor"]), ("batch", ["batch"])])
def test_matches_edger(r_oracle, jaccard, name, terms):
    design = build_design(*(r_oracle.samples[term] for term in [*terms, "condition"]))
    result = run_last_column_test(r_oracle.counts, design, r_oracle.library_sizes)
    assert_matches_edger(result, r_oracle.genes, name, jaccard)


def test_a_contrast_of_three_groups_matches_edger(r_oracle, jaccard):
    design = np.eye(3)[r_oracle.samples["cell_type"]]
    fit = fit_quasi_likelihood(r_oracle.counts, design, library_sizes=r_oracle.library_sizes)
    assert_matches_edger(fit.test([1, -0.5, -0.5]), r_oracle.genes, "contrast", jaccard)


def test_the_coding_of_the_design_does_not_matter(r_oracle):
    design = build_design(r_oracle.samples["batch"], r_oracle.samples["condition"])
    contrast = np.eye(design.shape[1])[-1]
    mixing = np.random.default_rng(0).normal(size=(len(contrast), len(contrast)))
    blocked = run_last_column_test(r_oracle.counts, design, r_oracle.library_sizes)
    dense = run_quasi_likelihood_test(
        r_oracle.counts, design @ mixing, contrast=contrast @ mixing, library_sizes=r_oracle.library_sizes
    )
    np.testing.assert_allclose(dense.log2_fold_change, blocked.log2_fold_change, atol=0.01)
    np.testing.assert_allclose(dense.p_value, blocked.p_value, atol=0.01)


def test_pairing_finds_planted_changes_that_donors_hide(draw_counts):
    rng = np.random.default_rng(0)
    donor, condition = np.divmod(np.arange(16), 2)
    means = rng.lognormal(5, 1, 1000) * rng.lognormal(0, 1, (8, 1000))[donor]
    means[condition == 1, :100] *= 2
    counts = draw_counts(rng, means, 0.03)
    paired = run_last_column_test(counts, build_design(donor, condition), np.full(16, 1e6))
    plain = run_last_column_test(counts, build_design(condition), np.full(16, 1e6))
    assert paired.log2_fold_change[:100].mean() == pytest.approx(1, abs=0.05)
    assert (paired.p_value[:100] < 1e-3).mean() > 0.9
    assert (plain.p_value[:100] < 1e-3).mean() < 0.1


@pytest.mark.parametrize("n_samples", [6, 40])
@pytest.mark.parametrize("paired", [False, True])
def test_null_p_values_are_calibrated(draw_counts, n_samples, paired):
    rng = np.random.default_rng(0)
    n_genes = 4000
    donor, condition = np.divmod(np.arange(n_samples), 2)
    sizes = rng.lognormal(0, 0.5, n_samples)
    means = sizes[:, None] * rng.lognormal(5, 1, n_genes) * rng.lognormal(0, 0.5 * paired, (n_samples, n_genes))[donor]
    counts = draw_counts(rng, means, rng.lognormal(-3, 0.4, n_genes))
    p = run_last_column_test(
        counts, build_design(donor, condition) if paired else build_design(condition), 1e6 * sizes
    ).p_value
    low, high = stats.binom.interval(0.999, n_genes, 0.05)
    assert low <= (p < 0.05).sum() <= high


@given(
    seed=st.integers(0, 9999),
    n_donors=st.integers(2, 15),
    n_genes=st.integers(1, 40),
    depth=st.floats(-4, 12),
    dispersion=st.sampled_from([1e-6, 0.2, 10]),
    paired=st.booleans(),
)
def test_awkward_counts_give_finite_answers(draw_counts, seed, n_donors, n_genes, depth, dispersion, paired):
    rng = np.random.default_rng(seed)
    donor, condition = np.divmod(np.arange(2 * n_donors), 2)
    sizes = rng.lognormal(0, 2, len(donor))
    counts = draw_counts(rng, sizes[:, None] * rng.lognormal(depth, 2, n_genes), dispersion)
    counts[condition == 1, 0] = 0
    result = run_last_column_test(
        counts, build_design(donor, condition) if paired else build_design(condition), 1e6 * sizes
    )
    assert np.isfinite(result).all()
    assert ((result.p_value >= 0) & (result.p_value <= 1)).all()
    assert (result.p_value[~counts.any(axis=0)] > 0.99).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": np.ones((4, 0))}, "no genes"),
        ({"library_sizes": np.array([9, 0, 9, 9])}, "1 of 4 samples have no counts"),
        ({"design": np.eye(4)}, "no replicates"),
        ({"design": np.ones((4, 2))}, "2 columns but rank 1"),
        ({"contrast": np.array([1])}, "one weight for each of the design's 2 columns"),
        ({"contrast": np.zeros(2)}, "not all zero"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {
        "counts": np.arange(12).reshape(4, 3),
        "design": build_design([0, 0, 1, 1]),
        "contrast": np.array([0, 1]),
        "library_sizes": np.full(4, 9),
    }
    with pytest.raises(InputError, match=message):
        run_quasi_likelihood_test(**arguments | change)
