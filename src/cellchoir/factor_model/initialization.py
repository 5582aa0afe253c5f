"""Initial scores: principal components of the whitened views, and of what small views have besides."""

from dataclasses import dataclass, replace

import numpy as np

from cellchoir.factor_model.blocks import NOISE_FLOOR
from cellchoir.factor_model.inference import Posterior, map_states
from cellchoir.factor_model.likelihood import ProfileNoise
from cellchoir.factor_model.loadings import ViewState

# Above this many samples, forming the N x N Gram matrix costs more than a few passes of subspace iteration.
_MAX_EXACT = 300
_PASS_COUNT = 3
_OVERSAMPLING = 10
# How far above the edge of the noise spectrum a component must lie, in Tracy-Widom units.
_MARGIN = 3.0
# A component of a small view must explain this many features' worth of variance. Log-ratios sum to 0, and that alone
# gives nearly 2.
_MIN_FEATURES = 2.2


@dataclass(frozen=True)
class Component:
    """A principal component of the residuals of one view, or of all.

    Attributes
    ----------
    scores
        (N,), 0 for samples that lack the view.
    strength
        The variance along it, over that along a random direction.
    noise, threshold
        The strength that independent noise rarely exceeds, and the strength that a factor needs.
    view
        The index of its view among those that vary, or -1 for all views.
    negligible
        The strength below which it explains too little of the variance to matter.
    """

    scores: np.ndarray
    strength: float
    noise: float
    threshold: float
    view: int
    negligible: float = 0.0

    @property
    def ratio(self) -> float:
        """The strength over the threshold."""
        return self.strength / self.threshold


def compute_noise_bound(dof: np.ndarray | float, feature_count: float) -> np.ndarray:
    """Return what the largest eigenvalue of a Wishart matrix, over its mean one, exceeds about once in 1,000."""
    rows, columns = np.sqrt(dof - 0.5), np.sqrt(feature_count - 0.5)
    return np.asarray((rows + columns) * (rows + columns + _MARGIN * np.cbrt(1 / rows + 1 / columns)) / feature_count)


def whiten_view(view: ViewState, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices (n,) of the samples that have a view, and its residuals (n, D) in standard deviations."""
    parts = [noise.whiten_residuals(z[noise.block.rows], view.w) for noise in view.noises]
    rows = np.concatenate([noise.block.rows for noise in view.noises])
    return rows, np.concatenate(parts) if parts[1:] else parts[0]


def compute_principal_scores(state: Posterior, factor_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the leading eigenvectors of sum_m Y_m Y_m' / e_m, scaled to mean square 1, shape (N, at most K).

    Y_m has the whitened residuals, and zeros where missing. e_m = (sqrt(n) + sqrt(D))^2 is the largest eigenvalue that
    noise gives a view of that shape, so a pattern counts by how far it exceeds its own view's noise, not by how many
    features the view has.
    """
    sample_count = len(state.z)

    def whiten_equally(view: ViewState) -> tuple[np.ndarray, np.ndarray]:
        # Without factors, the profiles with the largest scores have the lowest weights, and would count too little.
        noises = [
            noise.equalize_profile_weights() if isinstance(noise, ProfileNoise) else noise for noise in view.noises
        ]
        rows, residuals = whiten_view(replace(view, noises=noises), state.z)
        residuals[state.influence[rows] == 0] = 0
        return rows, residuals

    parts = map_states(whiten_equally, state.views)
    weights = [1 / np.sqrt(values.shape).sum() ** 2 for _, values in parts]
    if sample_count <= _MAX_EXACT:
        gram = np.zeros((sample_count, sample_count))
        for (rows, values), weight in zip(parts, weights, strict=True):
            gram[np.ix_(rows, rows)] += weight * (values @ values.T)
        strength, vectors = np.linalg.eigh(gram)
    else:
        image = rng.normal(size=(sample_count, factor_count + _OVERSAMPLING))
        for _ in range(_PASS_COUNT):
            basis = np.linalg.qr(image).Q
            image = np.zeros_like(basis)
            for (rows, values), weight in zip(parts, weights, strict=True):
                image[rows] += weight * (values @ (basis[rows].T.astype(np.float32) @ values).T)
        vectors, strength, _ = np.linalg.svd(image, full_matrices=False)

    leading = np.argsort(-strength)[:factor_count]
    # Directions beyond the data's rank are round-off.
    leading = leading[strength[leading] > 1e-6 * strength.max()]
    return np.asarray(vectors[:, leading] * np.sqrt(sample_count))


def compute_column_basis(design: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span those of `design`."""
    basis, singular_values, _ = np.linalg.svd(design, full_matrices=False)
    return basis[:, singular_values > 1e-6 * singular_values.max(initial=0)]


def find_small_view_components(null: Posterior, covariates: np.ndarray) -> list[Component]:
    """Return the components of small views that exceed noise once `covariates` (N, any) are regressed out.

    `null` is the state without factors. The strongest component comes first.
    """
    components = []
    for index, view in enumerate(null.views):
        if not view.view.is_small:
            continue
        rows, values = whiten_view(view, null.z)
        design = np.column_stack([null.membership.T, covariates])[rows]
        for feature_count in range(values.shape[1], 0, -1):
            basis = compute_column_basis(design)
            if (dof := len(rows) - basis.shape[1]) < 2:
                break
            residuals = values - basis @ (basis.T @ values)
            residuals /= np.sqrt((residuals**2).sum(axis=0) + NOISE_FLOOR * len(rows))
            u = np.linalg.svd(residuals, full_matrices=False).U[:, 0]
            # The variance of each product under sign flips of the samples. It limits the strength of a component that
            # is one outlier to 1. For normal scores the ratio is low by about 1 + 2 r^2.
            r_squared, flipped = (u @ residuals) ** 2, (u**2 / (1 - (basis**2).sum(axis=1)).clip(1e-3)) @ residuals**2
            robust = np.mean(r_squared / (flipped + 1e-12)) * (1 + 2 * r_squared.mean())
            noise = float(compute_noise_bound(dof, feature_count))
            scores = np.zeros(len(covariates))
            scores[rows] = u * np.sqrt(len(rows))
            strength, threshold = (
                min(dof * r_squared.mean(), robust),
                max(noise, _MIN_FEATURES * dof / feature_count),
            )
            if strength <= threshold:
                break
            components.append(Component(scores, strength, noise, threshold, index))
            design = np.column_stack([design, u])
    return sorted(components, key=lambda component: -component.ratio)
