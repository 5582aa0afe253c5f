"""Parallel analysis of the whitened residuals, in closed form.

Factors are added while the largest principal component of the residuals, in one view or in all together, exceeds the
edge of the Marchenko-Pastur spectrum. Correlated genes widen that spectrum, and the threshold rises with it.
"""

from dataclasses import dataclass, replace

import numpy as np

from cellchoir.factor_model.inference import Posterior, maximize_elbo
from cellchoir.factor_model.initialization import (
    Component,
    compute_column_basis,
    compute_noise_bound,
    whiten_view,
)
from cellchoir.factor_model.loadings import ViewState

# The threshold exceeds the edge by this many times the standard deviation that the eigenvalues have beyond noise's.
_EXCESS_WIDTHS = 3.0
# With thousands of genes any trace of structure is significant, so the threshold is at least this strength, and this
# fraction of the variance. The curvature that strong programs leave in log counts stays below that too.
_MIN_STRENGTH, _MIN_FRACTION = 1.3, 0.01
# In residual variances. Where the factors explain more, a clear further one would count as negligible.
_MAX_TOTAL_VARIANCE = 4
_MAX_FEATURE_WEIGHT = 4
_MIN_DOF = 3
_TREND_DEGREE = 4
_SCALING_ITERATIONS, _SCALING_RIDGE = 3, 0.05
_MAX_ITER, _TOL = 4, 0.02


@dataclass(frozen=True)
class _ResidualGram:
    """The products (n, n) of the residuals of the samples `rows`, over `feature_count` features of unit variance.

    `total_variance` is that of the data, in the same unit.
    """

    rows: np.ndarray
    gram: np.ndarray
    row_scales: np.ndarray
    feature_count: float
    total_variance: float


def run_parallel_analysis(
    null: Posterior, donors: np.ndarray, nuisance: np.ndarray, *, limit: int
) -> tuple[list[Component], list[Component], np.ndarray]:
    """Add up to `limit` factors to the large views of `null`, the state without factors.

    Returns the accepted components; each view's first component after those, if none of them passed, the closest
    first; and the fitted scores (N, accepted).
    """
    indices = [index for index, view in enumerate(null.views) if not view.view.is_small]
    state, accepted = replace(null, views=[null.views[index] for index in indices]), list[Component]()
    while len(accepted) < limit and (proposals := _propose_components(state, indices, donors, nuisance)):
        if proposals[0][-1].ratio <= 1:
            return accepted, [components[0] for components in proposals], state.z
        accepted += (candidates := proposals[0][: limit - len(accepted)])
        state = state.add_factors(np.column_stack([candidate.scores for candidate in candidates]))
        maximize_elbo(state, max_iter=_MAX_ITER, tol=_TOL)
        if state.z.shape[1] < len(accepted):  # A factor has collapsed.
            break
    return accepted[: state.z.shape[1]], [], state.z


def _propose_components(
    state: Posterior, indices: list[int], donors: np.ndarray, nuisance: np.ndarray
) -> list[list[Component]]:
    """Return the leading components of each view and of all together, those that most exceed their threshold first."""
    sample_count = len(state.z)
    # Loadings that differ between studies are no further factor, so each study has its own slopes.
    slopes = np.column_stack([np.ones(sample_count), state.z])
    design = np.hstack([nuisance, *(members[:, None] * slopes for members in state.membership)])
    pooled, scales, proposals = np.zeros((sample_count,) * 2), np.zeros(sample_count), []
    feature_count = total = 0.0
    for index, view in zip(indices, state.views, strict=True):
        residuals = _compute_residual_gram(view, state.z)
        proposals.append(_test_spectrum(residuals, design, donors, view=index))
        pooled[np.ix_(residuals.rows, residuals.rows)] += residuals.gram
        scales[residuals.rows] += residuals.feature_count * residuals.row_scales**2
        feature_count += residuals.feature_count
        total += residuals.feature_count * residuals.total_variance
    if len(rows := np.flatnonzero(scales)):
        residuals = _ResidualGram(
            rows,
            pooled[np.ix_(rows, rows)],
            np.sqrt(scales[rows] / feature_count),
            feature_count,
            total / feature_count,
        )
        proposals.append(_test_spectrum(residuals, design, donors, view=-1))
    return sorted(filter(None, proposals), key=lambda components: -components[-1].ratio)


def _compute_residual_gram(view: ViewState, z: np.ndarray) -> _ResidualGram:
    """Whiten a view's residuals, without each sample's trend in the features' means, and multiply them.

    Errors of normalisation, and the depth bias of unweighted log counts, are such trends.
    """
    rows, residuals = whiten_view(view, z)
    values = whiten_view(replace(view, w=view.w[:0]), z[:, :0])[1]
    total_variance = float(np.vdot(values, values) / max(np.vdot(residuals, residuals), 1e-20))
    boundaries = np.cumsum([len(noise.block.rows) for noise in view.noises])[:-1]
    for noise, part in zip(view.noises, np.split(residuals, boundaries), strict=True):
        block, means = noise.block, view.view.centres[noise.block.study, view.view.varying] / view.view.unit
        x = np.where(block.counts > 0, means - np.nanmean(means), 0)
        # Means that differ only by sampling error follow the loadings, and their trend would remove a factor.
        x = np.tanh(x / (2 * x.std())) if x.std() > 2 / np.sqrt(len(part)) else np.zeros_like(x)
        precision = noise.compute_mean_precision()
        basis = compute_column_basis(np.vander(x, _TREND_DEGREE + 1) * np.sqrt(precision)[:, None]).astype(np.float32)
        part -= part @ basis @ basis.T
    row_scales = np.concatenate([noise.compute_row_scales() for noise in view.noises])
    squares = np.einsum("nd,nd->d", residuals, residuals)
    # The noise floor leaves features that the factors explain exactly with residuals far below 1. Those stay small.
    # Whitening shrinks the genes of a program that has few, strong ones, so genes of high variance count more.
    # A weight above 1 + sqrt(D / n) would make one gene a component by itself.
    max_weight = min(_MAX_FEATURE_WEIGHT, 1 + np.sqrt(residuals.shape[1] / len(rows)) / 2)
    weights = np.max([noise.compute_relative_variances() for noise in view.noises], axis=0).clip(1, max_weight)
    weights = (weights / weights.mean()).astype(np.float32)
    # Unequal weights are as noisy as fewer equal ones.
    feature_count = float(weights.sum() ** 2 / np.vecdot(weights, weights))
    residuals *= np.sqrt(weights * (feature_count / len(weights)) / np.maximum(squares / len(rows), 0.1))
    return _ResidualGram(rows, (residuals @ residuals.T).astype(float), row_scales, feature_count, total_variance)


def _test_spectrum(residuals: _ResidualGram, design: np.ndarray, donors: np.ndarray, *, view: int) -> list[Component]:
    """Compare each leading eigenvalue with those below it. Return the components down to the clearest gap."""
    rows, feature_count = residuals.rows, residuals.feature_count
    values, vectors = _decompose_gram(residuals.gram, residuals.row_scales[:, None] * design[rows], donors[rows])
    if len(values) < _MIN_DOF or values[0] < 1e-3 * feature_count:
        return []
    # Factors of equal strength would mask each other, so each of the first third is tested against the rest alone.
    tested = np.arange(max(min(len(values), int(feature_count)) // 3, 1))
    dof = len(values) - tested
    mean, square = (np.cumsum(values[::-1] ** power)[::-1][tested + 1] / (dof - 1) for power in (1, 2))
    mean = np.maximum(mean, 1e-6 * values[0])
    excess = np.sqrt((square / mean**2 - 1 - dof / feature_count).clip(0))
    noise = compute_noise_bound(dof, feature_count)
    relevant = _MIN_FRACTION * dof * min(residuals.total_variance, _MAX_TOTAL_VARIANCE)
    threshold = np.maximum(noise + _EXCESS_WIDTHS * excess, np.maximum(_MIN_STRENGTH, 1 + relevant))
    ratio = values[tested] / mean / threshold
    last = int(ratio.argmax()) if ratio.max() > 1 else 0
    scores = np.zeros((last + 1, len(design)))
    scores[:, rows] = (vectors[:, : last + 1] / np.maximum(residuals.row_scales, 0.5)[:, None]).T
    scores /= np.sqrt(np.mean(scores**2, axis=1, keepdims=True))
    return [
        Component(z, value / mean[last], noise[last], threshold[last], view, 1 + relevant[last] / 2)
        for z, value in zip(scores, values, strict=False)
    ]


def _decompose_gram(gram: np.ndarray, design: np.ndarray, donors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues, largest first, and the components of the residuals that are orthogonal to `design`.

    The samples of each donor are first whitened among themselves. So a noisy sample or an unusual donor makes no
    component, and only what several donors share does.
    """
    order = np.argsort(donors, kind="stable")
    _, starts, sizes = np.unique(donors[order], return_index=True, return_counts=True)
    # The row indices of all donors with equally many samples, as (donors, samples).
    groups = [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]
    original = gram
    gram, design, transforms = gram.copy(), design.copy(), []
    for iteration in range(_SCALING_ITERATIONS + 1):
        basis = compute_column_basis(design)
        dof = len(gram) - basis.shape[1]
        projected = gram - basis @ (basis.T @ gram)
        projected -= projected @ basis @ basis.T
        variance = np.trace(projected) / max(dof, 1)
        if iteration == _SCALING_ITERATIONS or dof < _MIN_DOF or variance <= 0:
            break
        for rows in groups:
            identity = np.eye(rows.shape[1])
            expected = identity - basis[rows] @ basis[rows].mT
            observed = projected[rows[:, :, None], rows[:, None]] / variance
            transform = _compute_power(expected + _SCALING_RIDGE * identity, 0.5)
            transform = transform @ _compute_power(observed + _SCALING_RIDGE * identity, -0.5)
            design[rows], gram[rows] = transform @ design[rows], transform @ gram[rows]
            gram.T[rows] = transform @ gram.T[rows]
            transforms.append((rows, transform))
    values, vectors = np.linalg.eigh(projected)
    values, vectors = values[::-1][:dof], vectors[:, ::-1][:, : dof // _MIN_DOF]
    for rows, transform in reversed(transforms):
        vectors[rows] = transform.mT @ vectors[rows]
    return values, original @ vectors


def _compute_power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    """Raise a stack of symmetric positive definite matrices to a power."""
    values, vectors = np.linalg.eigh(matrices)
    return np.asarray(vectors * values.clip(1e-12)[:, None] ** exponent @ vectors.mT)
