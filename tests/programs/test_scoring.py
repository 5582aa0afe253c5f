from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import cellchoir as cc
from cellchoir.stats.weighted_mean import compute_permutation_p_values, compute_weighted_mean_scores


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    expression = pd.DataFrame(rng.poisson(0.4, (30, 200)).astype(float)).add_prefix("G").add_prefix("spot", axis=0)
    targets = rng.permutation(expression.columns)[:45]
    return expression, pd.DataFrame(
        {"source": np.repeat(["b", "a", "c"], 15), "target": targets, "weight": rng.normal(size=45)}
    )


def test_scores_equal_the_z_score_over_all_shuffles():
    x, w = np.array([0.0, 1, 5, 2, 2, 9]), np.array([1.5, 0, -1, 0, 0, 2])
    shuffled = np.array([np.dot(order, w) for order in permutations(x)])
    assert compute_weighted_mean_scores(x[None], w[:, None])[0, 0] == pytest.approx(
        (x @ w - shuffled.mean()) / shuffled.std()
    )


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix, sparse.csc_array])
def test_storage_and_gene_order_do_not_matter(data, storage):
    expression, sets = data
    shuffled = expression.sample(frac=1, axis="columns", random_state=0)
    stored = AnnData(storage(shuffled.to_numpy(np.float32)), shuffled[[]], shuffled.T[[]])
    scores = cc.score_signatures(stored, sets)
    assert list(scores.columns) == ["b", "a", "c"]
    pd.testing.assert_frame_equal(scores, cc.score_signatures(expression, sets))


def test_files_and_other_letter_case_give_the_same_scores(data, tmp_path):
    expression, sets = data
    expression.T.to_csv(tmp_path / "bulk.csv")
    sets.assign(target=sets["target"].str.lower()).to_csv(tmp_path / "sets.tsv", sep="\t", index=False)
    np.testing.assert_allclose(
        cc.score_signatures(tmp_path / "bulk.csv", tmp_path / "sets.tsv"), cc.score_signatures(expression, sets)
    )


def test_an_empty_spot_scores_zero_and_an_absent_set_is_named(data):
    expression, sets = data
    expression.iloc[0] = 0
    with pytest.warns(UserWarning, match="No gene of 'z'"):
        scores = cc.score_signatures(
            expression, pd.concat([sets, pd.DataFrame({"source": ["z"], "target": "?", "weight": 1})])
        )
    assert (scores.iloc[0, :3] == 0).all()
    assert scores["z"].isna().all()


def test_bad_input_is_refused(data):
    expression, sets = data
    with pytest.raises(cc.InputError, match="genes are shared"):
        cc.score_signatures(expression.add_prefix("X"), sets)
    with pytest.raises(cc.InputError, match="missing or infinite"):
        cc.score_signatures(expression.mask(expression > 2), sets)


@pytest.mark.parametrize("skewed", [False, True])
def test_p_values_hold_in_the_far_tail_of_long_tailed_loadings(skewed):
    rng = np.random.default_rng(0)
    x = rng.standard_t(3, 600)
    x = np.where(rng.random(600) < 0.05, 6 * np.abs(x), x)[None] if skewed else x[None]
    w = rng.permuted(np.tile(np.arange(600)[:, None] < 12, 20_000), axis=0).astype(float)
    p_values = compute_permutation_p_values(compute_weighted_mean_scores(x, w), x, w)
    assert 0.03 < np.mean(p_values < 0.05) < 0.07
    assert np.mean(p_values < 0.001) < 0.003
