import numpy as np
import pytest

import cellchoir as cc


@pytest.fixture(scope="module")
def data():
    content = {"muscle": 4, "T/NK": 1, "B": 1, "Fib": 2}
    fractions = [[0.3, 0.1, 0.2, 0.4]]
    return cc.simulate.simulate_mixtures(content=content, fractions=fractions, n_cells=[9, 21, 42, 84], n_genes=300)


def count_fractions(atlas, fixed=None):
    return cc.atlas_fractions(atlas, cell_type="cell_type", fixed=fixed)


def test_cells_and_profiles_give_the_share_of_labelled_cells(data):
    atlas = data.reference.copy()
    atlas.obs.loc["cell1", "cell_type"] = None
    expected = atlas.obs["cell_type"].value_counts(normalize=True).to_dict()
    for source in (atlas, cc.pseudobulk(atlas, sample="donor", cell_type="cell_type")):
        assert count_fractions(source).iloc[0].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize(
    "fixed", [{"muscle": 0.3}, {("B", "T/NK"): 0.3, "Fib": 0.4}, {("B", "T/NK", "Fib"): 0.7, "muscle": 0.3}]
)
def test_the_others_keep_their_ratios(data, fixed):
    np.testing.assert_allclose(count_fractions(data.reference, fixed)[data.content.index], data.cell_fractions)


def test_the_saved_row_calibrates_weights(data, tmp_path):
    count_fractions(data.reference, {"muscle": 0.3}).to_csv(tmp_path / "known.csv")
    weights = cc.cell_weights(data.reference, data.bulk, tmp_path / "known.csv", cell_type="cell_type").weights
    assert np.exp(np.ptp(np.log(weights["weight"] / data.content))) < 1.3


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"CM": 0.3}, "names 'CM'"),
        ({"B": 0.1, ("B", "Fib"): 0.3}, "names 'B'"),
        ({"muscle": 30}, "add up to 30"),
        ({"muscle": -0.1, "B": 0.5}, "from 0 to 1"),
        ({("B", "T/NK", "Fib", "muscle"): 0.5}, "add up to 1"),
    ],
)
def test_input_errors_are_explained(data, fixed, message):
    with pytest.raises(cc.InputError, match=message):
        count_fractions(data.reference, fixed)
