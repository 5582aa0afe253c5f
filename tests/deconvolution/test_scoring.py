import numpy as np
import pandas as pd
import pytest

import cellchoir as cc

TRUTH = pd.DataFrame({"B": [10, 30, 20], "T": [40, 20, 30], "other": 50}, index=["a", "b", "c"])


def test_types_are_summed_matched_and_renormalised():
    estimate = pd.DataFrame({"CD8": [0.2, 0.3], "CD4": [0.1, 0.5], "B": [0.7, 0.2]}, index=["b", "a"])
    score = cc.score_fractions(estimate, TRUTH, label_map={"CD4": "T", "CD8": "T"})
    assert score.rmse == pytest.approx(np.sqrt(0.01 / 2))
    assert score.trivial_rmse == pytest.approx(0.4)
    assert score.by_type["bias"].to_dict() == pytest.approx({"T": -0.05, "B": 0.05})
    assert score.by_type["correlation"].tolist() == pytest.approx([1, 1])
    assert score.dropped == ["c", "other"]
    assert np.isnan(score.coverage)


def test_one_sample_has_no_baseline():
    score = cc.score_fractions(TRUTH.head(1), TRUTH)
    assert score.rmse == 0
    assert np.isnan(score.trivial_rmse)


@pytest.mark.parametrize(
    ("estimate", "message"),
    [
        (TRUTH.add_prefix("x"), "share no cell type"),
        (TRUTH.rename(index=str.upper).rename(index="x{}".format), "no sample"),
        (0 * TRUTH, "all zero"),
    ],
)
def test_what_cannot_be_scored_is_refused(estimate, message):
    with pytest.raises(cc.InputError, match=message):
        cc.score_fractions(estimate, TRUTH)


def test_a_score_is_saved_and_loaded(tmp_path):
    score = cc.score_fractions(TRUTH.head(1), TRUTH)
    score.save(tmp_path / "score")
    loaded = cc.load(tmp_path / "score")
    assert (repr(loaded), loaded.dropped) == (repr(score), ["b", "c"])
    pd.testing.assert_frame_equal(loaded.by_type, score.by_type)
