import numpy as np

from cellchoir.weights.signature import evaluate_reconstitution


def test_a_bulk_of_noise_is_reconstituted_on_fitted_genes_but_not_on_held_out_ones():
    rng = np.random.default_rng(0)
    cpm, bulk = rng.exponential(size=(100, 100)), rng.exponential(size=(1, 100))
    table = evaluate_reconstitution(cpm, np.arange(100) % 2, bulk, np.array([[0.5, 0.5]]), sizes=[20], rng=rng)
    r = table.groupby("genes")["r_weighted"].median()
    assert r["fitted"] > 0.7
    assert abs(r["held out"]) < 0.3
