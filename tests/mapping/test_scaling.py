import numpy as np

from cellchoir.mapping.bulk import standardize_genes


def test_a_few_genes_that_take_over_a_library_do_not_lower_the_others():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.uniform(100, 500, 500), (10, 500))
    counts[:5, :20] *= 30
    scaled, *_ = standardize_genes(counts, "counts")
    assert abs(scaled[:5, 20:].mean()) < 0.1
