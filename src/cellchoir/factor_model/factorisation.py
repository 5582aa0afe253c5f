"""A whole fit: from raw views to ordered, signed factors in the views' own units."""

from dataclasses import dataclass, replace

import numpy as np

from cellchoir.factor_model.blocks import Data, TrainingData, prepare_data
from cellchoir.factor_model.inference import Posterior, centre_scores, maximize_elbo
from cellchoir.factor_model.initialization import compute_principal_scores, find_small_view_components
from cellchoir.factor_model.likelihood import ProfileNoise
from cellchoir.factor_model.rotation import compute_varimax_rotation
from cellchoir.stats.threads import limit_blas_threads
from cellchoir.stats.variance_explained import compute_sums_of_squares, to_variance_fractions

_INITIAL_ITER = 10
_INITIAL_INCLUSION = 0.5
_WIDE_FRACTION = 0.1


@dataclass(frozen=True)
class ViewFit:
    """The parameters of one view of D features, in its own units.

    Attributes
    ----------
    loadings, loading_sd
        (D, K), posterior means and standard deviations. Both are 0 for a feature that never varies.
    centres
        (G, D), each feature's mean at scores of 0; NaN where a study never measured it.
    noise_precision
        (G, D), of an average profile. It is 0 where a feature is unmeasured or constant in a study.
    residual_variance, profile_weights
        (G, D) and (N,), the parameters of `ProfileNoise`; NaN where they do not apply.
    """

    loadings: np.ndarray
    loading_sd: np.ndarray
    centres: np.ndarray
    noise_precision: np.ndarray
    residual_variance: np.ndarray
    profile_weights: np.ndarray


@dataclass(frozen=True)
class Factorisation:
    """K factors of M views, on N samples from G studies.

    Attributes
    ----------
    scores, score_sd
        (N, K), posterior means and standard deviations. A factor that the data do not support shrinks; once it has
        collapsed it has scores 0, standard deviations 1 and loadings 0.
    score_precision
        (G, K), the scores' prior precision in each study; ones with one study.
    sums_of_squares
        (G, M, K + 2), as `compute_sums_of_squares` gives them for each study and view.
    elbo
        The evidence lower bound after each iteration, for views scaled to mean square 1.
    converged
        Whether the fit converged within `max_iter` iterations.
    """

    scores: np.ndarray
    score_sd: np.ndarray
    views: list[ViewFit]
    score_precision: np.ndarray
    sums_of_squares: np.ndarray
    elbo: np.ndarray
    converged: bool

    @property
    def loadings(self) -> np.ndarray:
        """The loadings of all views, shape (features, K)."""
        return np.vstack([view.loadings for view in self.views])


def fit_factors(
    data: TrainingData,
    n_factors: int,
    *,
    rng: np.random.Generator,
    initial_scores: np.ndarray | None = None,
    sparse: bool = False,
    max_iter: int = 1000,
    tol: float = 0.01,
) -> Factorisation:
    """Fit Y_m = centres + Z W_m' + noise by variational group factor analysis.

    Factors are sorted by variance explained, summed over views and studies, as MOFA2 sorts them. Each is signed so that
    the cubes of its loadings, with every view scaled to mean square 1, have a positive sum.

    Parameters
    ----------
    data
        The views.
    n_factors
        K, which may be 0. If a small view has factors of its own, up to half of K are reserved for it.
    rng
        Used only for the initial scores, and only with more than 300 samples.
    initial_scores
        (N, K), where the fit starts, in place of the principal components.
    sparse
        Give the loadings a spike-and-slab prior.
    max_iter, tol
        As for `maximize_elbo`.
    """
    with limit_blas_threads():
        prepared = prepare_data(data)
        null = Posterior.from_data(prepared)
        state = (
            _initialize_factors(null, n_factors, rng, tol)
            if initial_scores is None
            else null.add_factors(initial_scores)
        )
        del null  # Its arrays are as large as the data.
        elbo, converged = maximize_elbo(state, max_iter=max_iter, tol=tol)
        if sparse and state.z.size:
            # Coordinate updates hardly rotate the factors, so both rotations are tried.
            starts = [_make_sparse(state, np.eye(len(state.private))), _make_sparse(state, _compute_varimax(state))]
            fits = [(start, *maximize_elbo(start, max_iter=max_iter, tol=tol)) for start in starts]
            state, elbo, converged = max(fits, key=lambda fit: fit[1][-1])
        centre_scores(state)
        return _build_factorisation(prepared, n_factors, state, elbo, converged)


def _initialize_factors(null: Posterior, factor_count: int, rng: np.random.Generator, tol: float) -> Posterior:
    """Add factors that start at principal components.

    Real expression always has one more weak component, and it would take over any factor that only a few features
    have. So when a small view has structure that a fit of the large views misses, factors are reserved for it.
    """
    large = replace(null, views=[view for view in null.views if not view.view.is_small])
    if factor_count > 1 and 0 < len(large.views) < len(null.views):
        large = large.add_factors(compute_principal_scores(large, factor_count, rng))
        maximize_elbo(large, max_iter=_INITIAL_ITER, tol=tol)
        shared = large.z[:, np.argsort(-sum((view.w**2).mean(axis=1) for view in large.views))]
        if own := find_small_view_components(null, shared)[: factor_count // 2]:
            scores = np.column_stack([shared[:, : factor_count - len(own)], *(component.scores for component in own)])
            return null.add_factors(scores, private_count=len(own))
    return null.add_factors(compute_principal_scores(null, factor_count, rng))


def _compute_varimax(state: Posterior) -> np.ndarray:
    """Return the varimax rotation of the loadings over their standard errors. Private factors are left alone."""
    shared = np.flatnonzero(~state.private)
    loadings = np.hstack([view.w / np.sqrt(view.s.max(axis=0)) for view in state.views]).T
    rotation = np.eye(len(state.private))
    rotation[np.ix_(shared, shared)] = compute_varimax_rotation(loadings[:, shared].astype(float))
    return rotation


def _make_sparse(state: Posterior, rotation: np.ndarray) -> Posterior:
    """Return a copy with a spike-and-slab prior, and with its factors rotated by an orthogonal matrix."""
    state = state.add_factors(state.z[:, :0])
    state.z = state.z @ rotation
    for view in state.views:
        view.w, view.alpha = rotation.T.astype(np.float32) @ view.w, _INITIAL_INCLUSION / (1 / view.alpha @ rotation**2)
        # The spike replaces the narrow end of Student's t prior, so only the widest priors keep their own scale.
        scales = view.precision_scales.min(axis=0)
        slab_scale = np.quantile(scales, _WIDE_FRACTION)
        view.precision_scales = np.tile(np.minimum(scales / slab_scale, 1), (len(rotation), 1))
        view.alpha = view.alpha * slab_scale
        view.theta = np.full(len(rotation), _INITIAL_INCLUSION)
    return state


def _build_factorisation(
    data: Data, factor_count: int, state: Posterior, elbo: np.ndarray, converged: bool
) -> Factorisation:
    """Order and sign the factors, pad them to K, and return to the views' units."""
    study_count, fitted_count = state.beta.shape
    states = dict(zip((m for m, view in enumerate(data.views) if view.blocks), state.views, strict=True))
    sums = np.zeros((study_count, len(data.views), fitted_count + 2))
    for m, fitted in states.items():
        for noise in fitted.noises:
            block = noise.block
            w, z = (fitted.w * (block.counts > 0)).T, state.z[block.rows]
            if isinstance(noise, ProfileNoise):
                sums[block.study, m] = compute_sums_of_squares(block.values, z, w, noise.precision, recentre=True)
            else:
                sums[block.study, m] = compute_sums_of_squares(block.values, z, w, block.mask)
    order = np.argsort(-to_variance_fractions(sums)[..., :-1].sum(axis=(0, 1)), kind="stable")
    skew = sum((np.vecdot(view.w * view.w, view.w) for view in state.views), np.zeros(fitted_count))
    sign = np.where(skew < 0, -1.0, 1.0)

    def arrange_factors(x: np.ndarray, fill: float = 0) -> np.ndarray:
        padded = np.full((*x.shape[:-1], factor_count), fill, dtype=float)
        padded[..., :fitted_count] = x[..., order]
        return padded

    views = []
    for m, view in enumerate(data.views):
        loadings, loading_sd = np.zeros((2, view.centres.shape[1], factor_count))
        centres, precision = view.centres.copy(), np.zeros_like(view.centres)
        variance, weights = np.full_like(centres, np.nan), np.full(len(state.z), np.nan)
        unit, varying = np.float64(view.unit), view.varying
        if m in states:
            loadings[varying] = arrange_factors(states[m].w.T * (sign * unit))
            loading_sd[varying] = arrange_factors(np.sqrt(states[m].s.T) * unit)
            for noise in states[m].noises:
                block, index = noise.block, (noise.block.study, varying)
                precision[index] = noise.compute_mean_precision() / unit**2
                if isinstance(noise, ProfileNoise):
                    centres[index] += np.where(block.counts > 0, noise.offset * unit, 0)
                    variance[index] = np.where(block.counts > 0, noise.variance * unit**2, np.nan)
                    weights[block.rows] = noise.profile_weights
        views.append(ViewFit(loadings, loading_sd, centres, precision, variance, weights))

    return Factorisation(
        scores=arrange_factors(state.z * sign),
        score_sd=arrange_factors(np.sqrt(state.v), 1),
        views=views,
        score_precision=arrange_factors(state.beta, 1) if study_count > 1 else np.ones((1, factor_count)),
        sums_of_squares=np.concatenate([arrange_factors(sums[..., :-2]), sums[..., -2:]], axis=-1),
        elbo=elbo,
        converged=converged,
    )
