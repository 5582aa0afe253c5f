import numpy as np
import pytest
from scipy import sparse

from cellchoir.weights import signature


def test_planted_markers_come_first_among_few_candidates(monkeypatch):
    monkeypatch.setattr(signature, "_N_CANDIDATES", 12)
    rng, types, means = np.random.default_rng(0), np.arange(90) % 3, np.full((3, 100), 20)
    means[[0, 1, 2], [10, 50, 90]] = 200
    cpm = sparse.csr_array(rng.poisson(means[types]) * 1.0)
    assert signature._select_candidate_genes(cpm, types)[:3].tolist() == [10, 50, 90]
    assert set(signature.rank_genes(cpm, types, rng).genes[:3]) == {10, 50, 90}


def test_f1_when_a_rare_type_is_always_taken_for_a_common_one():
    types = np.repeat([0, 1], [40, 10])
    ranking = signature.rank_genes(sparse.csr_array(np.ones((50, 3))), types, np.random.default_rng(0))
    precision, recall = 0.8, 1
    assert ranking.f1 == pytest.approx([2 / (1 / precision + 1 / recall), 0])
