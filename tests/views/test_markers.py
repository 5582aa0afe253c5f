import numpy as np
import pandas as pd

from cellchoir.views.markers import build_marker_table


def test_a_marker_is_found_although_another_type_did_not_measure_it():
    codes, means, measured = np.arange(24) % 4, np.full((4, 100), 100), np.ones((4, 100), dtype=bool)
    means[0, 0], measured[2:, 0] = 400, False
    counts = np.random.default_rng(0).poisson((means * measured)[codes])
    table = build_marker_table(counts, pd.Categorical.from_codes(codes, list("abcd")), pd.RangeIndex(100), measured)
    assert table[["cell_type", "gene"]].to_numpy().tolist() == [["a", 0]]
    np.testing.assert_allclose(table["log2_fold_change"], 2, atol=0.2)
