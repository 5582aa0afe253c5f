import numpy as np
import pytest

import cellchoir as cc
from cellchoir.aggregation.reference import build_reference
from cellchoir.deconvolution.profiles import build_type_profiles, shrink_profiles
from cellchoir.io.single_cell.atlas import open_atlas


def test_profiles_err_as_much_as_their_noise_says():
    data = cc.simulate.simulate_mixtures(n_genes=500, n_cells=60, donor_spread=0)
    with open_atlas(data.reference) as cells:
        reference = build_reference(cells, cell_type="cell_type")
    found = build_type_profiles(reference, reference.genes.index)
    truth = 1e6 * data.profiles.loc[reference.cell_types, found.genes].to_numpy()
    assert np.mean(np.log(found.cpm / truth) ** 2 / found.noise) == pytest.approx(1, abs=0.2)


def test_a_gene_on_which_the_types_agree_is_not_moved():
    cpm = np.tile([2.0, 50, 1000], (2, 1))
    np.testing.assert_allclose(shrink_profiles(cpm, 10 * cpm, np.full(2, 1e5))[0], cpm)
