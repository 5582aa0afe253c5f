"""Cross-validation of the model, which calibrates the uncertainty and the misfit of new samples.

A model fits its own samples too well, and genes are not independent as it assumes. So neither its residuals nor its
posterior variance say what to expect of a new sample.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cellchoir.factor_model.blocks import TrainingData
from cellchoir.factor_model.factorisation import fit_factors
from cellchoir.factor_model.model import FactorModel
from cellchoir.factor_model.split_half import MIN_DONORS
from cellchoir.projection.posterior import ObservedView, compute_joint_posterior, compute_posterior, weight_views

_FOLDS_FOR_FEW, _FOLDS, _FEW, _ENOUGH_HELD_OUT = 10, 5, 50, 100
# A refit starts from the model's scores. Later iterations mostly rotate it, and it is rotated onto the model anyway.
_MAX_ITER = 4


@dataclass(frozen=True)
class HeldOutFits:
    """H reference samples, each seen by a refit that lacked it, in M views.

    Attributes
    ----------
    gram, target, beta
        (H, M, K, K), (H, M, K) and (H, K): the terms of `compute_posterior` under the refit.
    rotation, expected, expected_variance
        (H, K, K) takes the refit's scores to the model's factors, where they should be `expected`, (H, K).
    misfit, n_features
        (H, M), 0 where a sample lacks a view.
    rows
        (H,), the samples' indices in the model.
    """

    gram: np.ndarray
    target: np.ndarray
    beta: np.ndarray
    rotation: np.ndarray
    expected: np.ndarray
    expected_variance: np.ndarray
    misfit: np.ndarray
    n_features: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_refits(cls, model: FactorModel, donors: np.ndarray, rng: np.random.Generator) -> Self:
        """Hold out whole donors in turn. donors: (N,), codes."""
        if donors.max() + 1 < MIN_DONORS:
            donors = np.arange(len(donors))
        folds = rng.permutation(donors.max() + 1)[donors] % (_FOLDS_FOR_FEW if len(donors) <= _FEW else _FOLDS)
        data, used = model.get_training_data(), [f for f in np.unique(folds) if (folds < f).sum() < _ENOUGH_HELD_OUT]
        parts = [_refit_fold(model, data, folds == fold, rng) for fold in used]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def typical_misfit(self) -> np.ndarray:
        """Each view's median misfit, shape (M,); 1, as the model has it, where no refit could tell."""
        return np.array([np.median(view[view > 0]) if view.any() else 1 for view in self.misfit.T])

    def compute_excess_variance(self, has_view: np.ndarray) -> np.ndarray:
        """Compute the squared error of scores from these views (M,) beyond what the posterior allows, shape (K,)."""
        rows = self.n_features[:, has_view].any(axis=1)
        z, covariance = compute_posterior(
            self.gram[:, has_view].sum(axis=1), self.target[:, has_view].sum(axis=1), self.beta
        )
        errors = np.vecmat(z, self.rotation) - self.expected
        allowed = np.einsum("hjk,hjk->hk", self.rotation, covariance @ self.rotation) - self.expected_variance
        return np.asarray((errors**2 - allowed)[rows].sum(axis=0).clip(0) / max(rows.sum(), 1))


def _refit_fold(
    model: FactorModel, data: TrainingData, is_held: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Return the fields of `HeldOutFits` for one refit. A study that it lacks altogether cannot be scored."""
    scores, score_sd, studies = model.scores.to_numpy(), model.score_sd.to_numpy(), np.asarray(data.studies)
    kept_studies, codes = np.unique(studies[~is_held], return_inverse=True)
    sparse = model.has_sparse_loadings
    training, start = data.select_rows(~is_held), scores[~is_held]
    fit = fit_factors(training, scores.shape[1], rng=rng, initial_scores=start, sparse=sparse, max_iter=_MAX_ITER)
    rows = is_held & np.isin(studies, kept_studies)
    study = np.searchsorted(kept_studies, studies[rows])
    observed = []
    for (values, sampling_variance), view in zip(data.iterate_views(), fit.views, strict=True):
        y, tau, variance = values[rows] - view.centres[study], view.noise_precision[study], None
        if sampling_variance is not None:
            variance = view.residual_variance[study]
            tau = 1 / (sampling_variance[rows] + variance)
        observed.append(ObservedView.from_values(y, tau, view.loadings, view.loading_sd, residual_variance=variance))
    weighted = weight_views(observed, fit.score_precision[study])
    # The refit has other axes and, in each study, another origin.
    design = np.column_stack([fit.scores, np.eye(len(kept_studies))[codes]])
    ridge = np.diag(np.append((fit.score_sd**2).sum(axis=0), np.zeros(len(kept_studies))))
    rotation, origins = np.split(
        np.linalg.solve(design.T @ design + ridge, design.T @ scores[~is_held]), [scores.shape[1]]
    )
    z, _ = compute_joint_posterior(weighted, fit.score_precision[study])
    return (
        np.stack([view.gram for view in weighted], axis=1),
        np.stack([view.target for view in weighted], axis=1),
        fit.score_precision[study],
        np.tile(rotation, (len(study), 1, 1)),
        scores[rows] - origins[study],
        score_sd[rows] ** 2,
        np.column_stack([view.compute_misfit(z) for view in observed]),
        np.column_stack([view.n_features for view in observed]),
        np.flatnonzero(rows),
    )
