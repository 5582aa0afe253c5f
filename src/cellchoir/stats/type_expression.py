"""Expression per cell type in bulk samples, and tests of a covariate within a cell type.

With u the RNA fractions, P the profiles and a_skg = u_sk P_kg / sum_j u_sj P_jg type k's share of gene g in sample s,
the log expression of type k deviates from P by x_skg, and the bulk deviates from the mixture by about

    r_sg = sum_k a_skg x_skg + counting noise
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

_TYPE_CORRELATION = 0.7  # Of x between two types.
_MIN_VARIANCE = 0.02
_PSEUDOCOUNT = 0.1  # As a multiple of the expected value.
_MIN_EFFECT_SD, _EFFECT_SD_RATIO = 0.5, 2.0
_COMPOSITION_SD = 0.3
_BLOCK_SIZE = 2**22  # Values in one temporary array.


class TypeEffects(NamedTuple):
    """The change in natural log expression per unit of the tested column. Arrays are (n_types, n_genes)."""

    effects: np.ndarray
    standard_errors: np.ndarray
    p_values: np.ndarray


def split_expression(cpm: np.ndarray, read_sizes: np.ndarray, rna: np.ndarray, profiles: np.ndarray) -> np.ndarray:
    """Return each type's counts per million as (n_types, n_samples, n_genes), from the posterior mean of x.

    x has one variance per gene, estimated from the cohort, and is correlated between types. Counting noise is part of
    every type's realized expression, so it is not removed.
    cpm: (n_samples, n_genes). read_sizes: (n_samples,), the CPM of one read, or 0. rna: (n_samples, n_types).
    profiles: (n_types, n_genes), positive counts per million.
    """
    layers = np.empty((len(profiles), *cpm.shape), dtype=np.float32)
    read_size = read_sizes[:, None]
    for genes in _iterate_blocks(cpm.shape[1], rna.size):
        observed, means = cpm[:, genes], profiles[:, genes]
        expected = rna @ means
        shares = rna.T[:, :, None] * means[:, None] / expected
        expected *= (observed.mean(axis=0) + 1e-6) / expected.mean(axis=0)
        offsets = _PSEUDOCOUNT * expected + read_size / 2
        residuals = (1 + _PSEUDOCOUNT) * np.log((observed + offsets) / (expected + offsets))
        residuals -= residuals.mean(axis=0)
        noise = read_size * expected / (expected + read_size) ** 2
        variance = np.maximum((residuals**2 - noise).mean(axis=0), _MIN_VARIANCE)
        covariances = variance * (_TYPE_CORRELATION + (1 - _TYPE_CORRELATION) * shares) + noise
        factors = np.exp(covariances / (shares * covariances).sum(axis=0) * residuals)
        layers[:, :, genes] = means[:, None] * factors * observed / ((shares * factors).sum(axis=0) * (rna @ means))
    layers *= 1e6 / np.maximum(layers.sum(axis=2, keepdims=True), 1e-12)
    return layers


def compute_residuals(cpm: np.ndarray, rna: np.ndarray, profiles: np.ndarray, pseudocount: float) -> np.ndarray:
    """Return r, less each sample's robust regression on the shares a, which is what errors in `rna` would leave."""
    expected = rna @ profiles
    profiles = profiles * cpm.mean(axis=0) / expected.mean(axis=0)
    expected = rna @ profiles + pseudocount
    residuals = np.log((cpm + pseudocount) / expected)
    residuals -= residuals.mean(axis=0)
    variances = residuals.var(axis=0) + 1e-3
    for residual, denominators in zip(residuals, expected, strict=True):
        slopes, remainder = profiles / denominators, residual
        for _ in range(5):
            weighted = slopes / (variances + remainder**2)
            remainder = residual - np.linalg.lstsq(weighted @ slopes.T, weighted @ residual)[0] @ slopes
        residual[:] = remainder
    return np.asarray(residuals)


def fit_type_effects(
    residuals: np.ndarray, rna: np.ndarray, profiles: np.ndarray, tested: np.ndarray, contrasts: np.ndarray
) -> TypeEffects:
    """Test beta_k = 0 in r_s = t_s sum_k a_sk beta_k + gamma . log u_s + nuisance + noise, for each gene and type.

    The other types' beta are random effects, with a standard deviation of at least twice the gene's change in bulk. So
    a change is attributed to a type only if the others cannot account for it. The random slopes gamma absorb
    errors in the reference's shares, which follow composition.
    tested: (n_samples,), the column t. contrasts: (df, n_samples), rows that cancel the nuisance columns and give
    uncorrelated errors of equal variance.
    """
    (type_count, gene_count), df = profiles.shape, len(contrasts) - 1
    tested, responses = tested - tested.mean(), (contrasts @ residuals).T
    column = contrasts @ tested
    prior_variances = _MIN_EFFECT_SD**2 + (_EFFECT_SD_RATIO * responses @ column / (column @ column)) ** 2
    composition = _COMPOSITION_SD * contrasts @ np.log(rna + 0.01)
    projection = (contrasts[None] * (tested[:, None] * rna).T[:, None]).reshape(-1, len(tested))
    effects, variances = np.empty((2, gene_count, type_count))
    residual_df = np.empty((gene_count, 1))
    for genes in _iterate_blocks(gene_count, 2 * type_count * max(len(tested), 2 * type_count)):
        y, scales = responses[genes], np.sqrt(prior_variances[genes, None])
        interactions = (1 / (rna @ profiles[:, genes]).T @ projection.T).reshape(len(y), type_count, -1)
        interactions *= (profiles[:, genes].T * scales)[:, :, None]
        x = np.concatenate([interactions, np.broadcast_to(composition.T, interactions.shape)], axis=1)
        # All coefficients now have a standard normal prior, and one eigendecomposition serves every noise variance.
        eigenvalues, vectors = np.linalg.eigh(x @ x.mT)
        eigenvalues, cross = np.maximum(eigenvalues, 0), np.vecmat(np.matvec(x, y), vectors)
        total = np.vecdot(y, y)[:, None]
        noise = total / df + 1e-12
        for _ in range(8):
            inverses = 1 / (eigenvalues + noise)
            squares = total - (cross**2 * inverses * (1 + noise * inverses)).sum(axis=1, keepdims=True)
            freedom = np.maximum(df + 1 - (eigenvalues * inverses).sum(axis=1, keepdims=True), 1)
            noise = np.maximum(squares / freedom, 1e-6)
        inverses, rows = 1 / (eigenvalues + noise), vectors[:, :type_count]
        # Divide out the prior of the tested type alone.
        information = np.maximum(np.matvec(rows**2, eigenvalues * inverses), 1e-12)
        effects[genes] = scales * np.matvec(rows, cross * inverses) / information
        variances[genes] = scales**2 * np.matvec(rows**2, noise * inverses) / information
        residual_df[genes] = freedom
    errors = np.sqrt(variances)
    return TypeEffects(effects.T, errors.T, 2 * stdtr(residual_df, -np.abs(effects) / errors).T)


def _iterate_blocks(gene_count: int, values_per_gene: int) -> Iterator[slice]:
    size = max(_BLOCK_SIZE // values_per_gene, 1)
    return (slice(start, start + size) for start in range(0, gene_count, size))
