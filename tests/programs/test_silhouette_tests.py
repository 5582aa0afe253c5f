import numpy as np
import pandas as pd
from sklearn.metrics import silhouette_samples

import cellchoir as cc
from cellchoir.programs.silhouette_tests import compare_silhouettes
from cellchoir.stats.silhouettes import compute_jackknife_silhouettes


def test_the_replicates_equal_scikit_learn_on_each_subset():
    x, groups, blocks = (
        np.random.default_rng(0).normal(size=(14, 3)),
        np.repeat([0, 1, 2], [7, 5, 2]),
        np.arange(14) % 5,
    )
    expected = [
        pd.Series(silhouette_samples(x[is_kept], groups[is_kept])).groupby(groups[is_kept]).mean()
        for is_kept in blocks != np.arange(5)[:, None]
    ]
    np.testing.assert_allclose(compute_jackknife_silhouettes(x, groups, blocks), expected, atol=1e-9)


def test_equally_good_embeddings_differ_at_the_nominal_rate_with_repeated_donors():
    rng, donors = np.random.default_rng(0), pd.Series(np.arange(60) // 2).rename(index=str)
    labels, p_values = donors % 2, []
    for _ in range(8):
        embeddings = {
            f"e{index}": pd.DataFrame(
                rng.normal(size=(30, 3))[donors] + 0.2 * rng.normal(size=(60, 3)), donors.index
            ).add(labels, axis="index")
            for index in range(20)
        }
        pairs = [(f"e{index}", f"e{index + 10}") for index in range(10)]
        p_values += list(compare_silhouettes(embeddings, cc.silhouettes(embeddings, labels), pairs, donors)["p_value"])
    assert np.mean(np.less(p_values, 0.05)) < 0.09


def test_given_the_embeddings_the_public_comparison_is_the_jackknife():
    rng, labels = np.random.default_rng(0), pd.Series(np.arange(30) % 2).rename(index=str)
    noise = pd.DataFrame(rng.normal(size=(30, 2)), labels.index)
    embeddings = {"separated": noise.add(5 * labels, axis="index"), "noise": noise}
    widths = cc.silhouettes(embeddings, labels)
    jackknife, signed_rank = cc.compare_embeddings(widths, embeddings), cc.compare_embeddings(widths)
    pd.testing.assert_frame_equal(jackknife, compare_silhouettes(embeddings, widths, [("separated", "noise")], None))
    np.testing.assert_allclose(jackknife["effect"], signed_rank["effect"])
    assert (jackknife["p_value"] < 0.001).all()
