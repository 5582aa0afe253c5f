"""The specificity test, of whether a signature follows a term more closely than matched random signatures do.

A random signature has the signature's weights, each moved to another gene of the same expression stratum. The statistic
is the score's t-statistic, as Fisher's z. The size of the effect alone would not do: co-expressed genes, such as the
markers of any cell type, move together and so exceed random genes in almost any comparison.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from cellchoir.design.contrasts import COMBINED, CONTRAST_COLUMNS
from cellchoir.design.hypotheses import Hypothesis
from cellchoir.design.specification import Design

_BATCH_SIZE, _BATCH_COUNT = 111, 9
_ENOUGH_EXCEEDANCES = 20  # A p-value is then known to about 20% (Besag and Clifford 1991).
_MIN_STRATUM_SIZE, _MAX_STRATA = 100, 20
_RANK = 24


class StudyGenes(NamedTuple):
    """One study's genes, under identifiers that are stable across studies."""

    values: pd.DataFrame  # Samples x genes, standardized by gene.
    levels: np.ndarray  # (n_genes,): mean expression, on any scale.
    weights: pd.DataFrame  # Genes x signatures.


class _Projection(NamedTuple):
    """The genes' coordinates under one hypothesis in one study, from which any weighted sum's statistics follow."""

    tests: pd.MultiIndex  # `covariate`, `level` and `baseline` of each statistic; the joint test is last if it is kept.
    contrasts: np.ndarray  # (n_tested, n_contrasts): unit vectors in the tested subspace.
    coordinates: np.ndarray  # (n_genes, n_tested + rank): the tested subspace, then the leading residual components.
    remainders: np.ndarray  # (n_genes,): the residual sum of squares outside these components.
    observed: pd.DataFrame  # Signatures x statistics, from the exact residuals.
    sample_count: int


def compute_specificity(tests: pd.DataFrame, studies: Mapping[str, StudyGenes], design: Design, seed: int) -> pd.Series:
    """Return a two-sided permutation p-value for each row of `tests`, from up to 999 random signatures.

    All studies share the random genes, since a random signature that differs in one study tends to differ in the next.
    A row whose `effect` has the opposite sign to the statistic gets 1. Rows of other signatures get NaN.
    """
    rng = np.random.default_rng(seed)
    levels = pd.concat([pd.Series(s.levels, s.values.columns).rank(pct=True) for s in studies.values()], axis="columns")
    levels = levels.sort_index()  # The draws then do not depend on the order of the genes.
    weights = (
        pd.concat([study.weights for study in studies.values()]).groupby(level=0).first()
        if len(studies) > 1
        else next(iter(studies.values())).weights
    )
    weights = weights.reindex(levels.index).fillna(0)
    projections = [
        (name, _project_genes(study, hypothesis, levels.index, rng))
        for name, study in studies.items()
        for hypothesis in design.build_hypotheses(study.values.index)
    ]
    if not projections:
        return pd.Series(np.nan, tests.index)
    keys = [(name, *test) for name, projection in projections for test in projection.tests]
    observed = np.hstack([projection.observed.reindex(weights.columns).to_numpy() for _, projection in projections])
    # Each statistic counts once for its study, and with the weight sqrt(n) for the combination.
    codes, combined = pd.factorize(pd.Series([(COMBINED, *key[1:]) for key in keys]))
    sizes = np.concatenate([np.full(len(projection.tests), projection.sample_count) for _, projection in projections])
    mixing = np.eye(len(keys))
    if len(studies) > 1:
        keys, mixing = [*keys, *combined], np.hstack([mixing, np.eye(len(combined))[codes] * np.sqrt(sizes)[:, None]])

    is_scored = np.isfinite(observed)
    observed = np.nan_to_num(observed) @ mixing
    exceedances, draws = np.zeros(observed.shape), np.zeros((len(observed), 1))
    members = sparse.csr_array(weights.to_numpy(np.float32).T)
    strata = _assign_strata(levels)
    for _ in range(_BATCH_COUNT):
        sampler = _StratifiedSampler.draw_permutations(strata, rng)
        for index in np.flatnonzero(((exceedances < _ENOUGH_EXCEEDANCES) & (observed != 0)).any(axis=1)):
            random_weights = sampler.move_weights(members[[index]])
            statistics = np.hstack([_compute_random_statistics(random_weights, part) for _, part in projections])
            statistics = np.where(is_scored[index], statistics, 0) @ mixing
            exceedances[index] += (np.abs(statistics) >= np.abs(observed[index]) * (1 - 1e-4)).sum(axis=0)
            draws[index] += _BATCH_SIZE

    rows = weights.columns.get_indexer(tests["signature"])
    columns = pd.MultiIndex.from_tuples(keys).get_indexer(pd.MultiIndex.from_frame(tests[["study", *CONTRAST_COLUMNS]]))
    p_values = ((exceedances + 1) / (draws + 1))[rows, columns]
    p_values[observed[rows, columns] * tests["effect"].to_numpy() < 0] = 1
    return pd.Series(np.where((rows >= 0) & (columns >= 0), p_values, np.nan), tests.index)


class _StratifiedSampler(NamedTuple):
    """A batch of permutations of the genes: random cyclic shifts of each stratum's shuffled order."""

    order: np.ndarray  # The genes by stratum, each stratum twice in a row, so that a shift needs no modulus.
    positions: np.ndarray  # (n_genes,): each gene's first index in `order`.
    strata: np.ndarray
    shifts: np.ndarray  # (batch size, n_strata).

    @classmethod
    def draw_permutations(cls, strata: np.ndarray, rng: np.random.Generator) -> _StratifiedSampler:
        sizes, positions = np.bincount(strata), np.empty(len(strata), np.int32)
        order = np.concatenate([np.tile(rng.permutation(np.flatnonzero(strata == s)), 2) for s in range(len(sizes))])
        positions[:] = np.unique(order, return_index=True)[1]
        return cls(order.astype(np.int32), positions, strata, rng.integers(sizes, size=(_BATCH_SIZE, len(sizes))))

    def move_weights(self, weights: sparse.csr_array) -> sparse.csr_array:
        """Turn one row of weights into a row for each permutation."""
        genes = self.order[self.positions[weights.indices] + self.shifts[:, self.strata[weights.indices]]]
        indptr = np.arange(_BATCH_SIZE + 1, dtype=np.int32) * np.int32(weights.nnz)
        return sparse.csr_array(
            (np.tile(weights.data, _BATCH_SIZE), genes.ravel(), indptr), (_BATCH_SIZE, len(self.strata))
        )


def _assign_strata(levels: pd.DataFrame) -> np.ndarray:
    """Cut the genes into equal strata, by the number of studies that have them and then by their mean level."""
    order = np.lexsort((levels.mean(axis="columns").round(9), levels.count(axis="columns")))
    stratum_count = np.clip(len(order) // _MIN_STRATUM_SIZE, 1, _MAX_STRATA)
    return np.asarray(np.argsort(order) * stratum_count // len(order))


def _project_genes(study: StudyGenes, hypothesis: Hypothesis, genes: pd.Index, rng: np.random.Generator) -> _Projection:
    rows, tested_count = study.values.index.get_indexer(hypothesis.samples), hypothesis.tested_count
    indices = genes.get_indexer(study.values.columns)
    # As in a score, each sample is centred and scaled over the genes.
    values = study.values.to_numpy()[rows].astype(np.float32)
    values -= values.mean(axis=1, keepdims=True)
    values /= np.sqrt(np.einsum("ng,ng->n", values, values))[:, None].clip(1e-9)
    basis, triangle = np.linalg.qr(hypothesis.matrix)
    fitted = basis.T.astype(np.float32) @ values
    values -= basis.astype(np.float32) @ fitted

    # One power iteration finds the leading residual components; with few samples, they span all the residuals.
    sketch = values @ (values.T @ rng.standard_normal((len(values), min(_RANK, len(values))), np.float32))
    components = np.linalg.qr(sketch)[0].T @ values
    coordinates = np.zeros((len(genes), tested_count + len(components)), np.float32)
    coordinates[indices] = np.vstack([fitted[-tested_count:], components]).T
    remainders = np.zeros(len(genes), np.float32)
    remainders[indices] = np.maximum(np.einsum("ng,ng->g", values, values) - (components**2).sum(axis=0), 0)

    tests = [(hypothesis.name, level, baseline) for level, baseline, _ in hypothesis.contrasts]
    contrasts = np.reshape([contrast.weights for contrast in hypothesis.contrasts], (-1, tested_count)).T
    if tested_count > 1 and any(variable.kind == "spline" for variable in hypothesis.term.variables):
        tests, contrasts = [], contrasts[:, :0]
    contrasts = np.linalg.solve(triangle[-tested_count:, -tested_count:].T, contrasts)
    contrasts /= np.linalg.norm(contrasts, axis=0)
    if (joint := (hypothesis.name, "", "")) not in tests and tested_count > 1 and hypothesis.term.kind != "groups":
        tests.append(joint)
    weights = study.weights.to_numpy(np.float32)
    residual_squares = ((values @ weights) ** 2).sum(axis=0)
    observed = _compute_statistics(weights.T @ fitted[-tested_count:].T, residual_squares, contrasts)[:, : len(tests)]
    index = pd.MultiIndex.from_tuples(tests, names=CONTRAST_COLUMNS)
    return _Projection(
        index, contrasts, coordinates, remainders, pd.DataFrame(observed, study.weights.columns), len(rows)
    )


def _compute_random_statistics(weights: sparse.csr_array, projection: _Projection) -> np.ndarray:
    """Outside the leading components, random genes are nearly uncorrelated, so their sums of squares add up."""
    tested, components = np.split(weights @ projection.coordinates, [len(projection.contrasts)], axis=1)
    remainders = (weights.data**2 * projection.remainders[weights.indices]).reshape(len(tested), -1).sum(axis=1)
    statistics = _compute_statistics(tested, (components**2).sum(axis=1) + remainders, projection.contrasts)
    return statistics[:, : len(projection.tests)]


def _compute_statistics(tested: np.ndarray, residual_squares: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
    """Return Fisher's z of the partial correlation with each contrast, then of the multiple correlation."""
    effects = np.column_stack([tested @ contrasts, np.linalg.norm(tested, axis=1)])
    return np.asarray(np.arcsinh(effects / np.sqrt(residual_squares[:, None] + 1e-12)))
