"""Robust regression of expression on a mixture of profiles: the solver of deconvolution and of cell weights.

For sample s and gene g, with amounts u, gene effects e, covariates x and a pseudocount c:

    log(y_sg + c_s) ~ Student-t(log(m_sg + c_s), s_s^2 + v_sg)        m_sg = e_g exp(b_s . x_g) sum_k u_sk P_kg

v is the variance from counting reads and from the error of P. The slopes b are normal, and so is log u, less its
offsets and its mean, which leaves each sample's scale free. P may move with scores z ~ N(0, I).
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from cellchoir.stats.threads import map_in_threads

DEGREES_OF_FREEDOM = 2.0
PSEUDOCOUNT = 2.0  # Per million, or in reads if that is more.
_MIN_VARIANCE, _LOG_VARIANCE_SD = 1e-3, 10.0
_MAX_STEP, _MIN_STEP = 1.5, 1e-6
TOLERANCE, MAX_ITERATIONS = 5e-3, 200  # The tolerance is twice the predicted gain in log posterior.
_CHUNK_VALUES = 1 << 20  # The Jacobians of a chunk of samples stay in the processor's cache.


class ProfileResponse(Protocol):
    """How profiles move with scores."""

    @property
    def loadings(self) -> np.ndarray:
        """(n_types, n_factors, n_genes)."""

    def shift_profiles(self, profiles: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the profiles at z and their derivatives by loadings . z, each (n_samples, n_types, n_genes)."""

    def compute_variance(self, profiles: np.ndarray, noise: np.ndarray, moved: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Return the variance of the profiles `moved`, given the variance `noise` of the log of `profiles`."""


class MixtureModel(NamedTuple):
    """What all samples share."""

    profiles: np.ndarray  # (n_types, n_genes): per million, positive.
    log_variances: np.ndarray  # (n_types, n_genes): the variance of the log of `profiles`.
    covariates: np.ndarray  # (n_slopes, n_genes), each centred. There may be none.
    slope_sds: np.ndarray  # (n_slopes,)
    gene_effects: np.ndarray | float = 1.0  # (n_genes,)
    amount_sd: float = 3.0
    response: ProfileResponse | None = None


class MixtureFit(NamedTuple):
    """The posterior mode, with a row per sample."""

    amounts: np.ndarray  # (n_samples, n_types): u.
    scores: np.ndarray  # (n_samples, n_factors)
    covariance: np.ndarray  # (n_samples, n_types + n_factors, same): of log u, less its mean, and the scores.
    expected: np.ndarray  # (n_samples, n_genes): m.
    residuals: np.ndarray  # (n_samples, n_genes): of the logs.
    precisions: np.ndarray  # (n_samples, n_genes): the Student-t weight of each residual.
    scale: np.ndarray  # (n_samples,): s.
    converged: np.ndarray  # (n_samples,)
    objective: np.ndarray  # (n_samples, MAX_ITERATIONS): the log posterior after each iteration; it never falls.

    @property
    def shares(self) -> np.ndarray:
        """The amounts, scaled to sum to 1."""
        return np.asarray(self.amounts / self.amounts.sum(axis=1, keepdims=True))


def fit_mixtures(
    values: np.ndarray,
    model: MixtureModel,
    *,
    read_sizes: np.ndarray | None = None,
    offsets: np.ndarray | None = None,
    advance: Callable[[float], None] = lambda _: None,
) -> MixtureFit:
    """Maximize each sample's posterior by Gauss-Newton steps, halving any step that would lower it.

    v depends on the amounts. It is evaluated at a pilot fit and then held fixed, so there is one objective.
    values: (n_samples, n_genes), on about the scale of the profiles. read_sizes: (n_samples,), the value of one read,
    or 0. offsets: (n_samples, n_types), the prior means of log u up to a constant, or -inf for an absent type.
    """
    sample_count, (type_count, gene_count) = len(values), model.profiles.shape
    reads = np.zeros(sample_count) if read_sizes is None else read_sizes
    prior_amounts = np.ones((sample_count, type_count)) if offsets is None else np.exp(offsets)
    row_count = len(model.covariates) + type_count * (1 if model.response is None else 6)
    chunk_size = max(1, _CHUNK_VALUES // (row_count * gene_count))

    def fit_chunk(start: int) -> MixtureFit:
        rows = slice(start, start + chunk_size)
        fit = _Posterior(values[rows], reads[rows, None], prior_amounts[rows], model).fit_samples()
        advance(len(fit.amounts))
        return fit

    fits = map_in_threads(fit_chunk, range(0, sample_count, chunk_size))
    return MixtureFit(*map(np.concatenate, zip(*fits, strict=True)))


def estimate_gene_effects(values: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
    """Return the factor by which each gene's mean value exceeds its mean in `mixtures`, after scaling each sample.

    values, mixtures: (n_samples, n_genes), per million. A ratio of means leaves the mean composition where it was.
    """
    ratios = (values + PSEUDOCOUNT) / (mixtures + PSEUDOCOUNT)
    scales = np.median(ratios, axis=1, keepdims=True)
    # In a shallow sample most values are zero, and only the totals give the scale.
    is_shallow = np.median(values, axis=1, keepdims=True) == 0
    totals = (values.sum(axis=1, keepdims=True) + PSEUDOCOUNT) / mixtures.sum(axis=1, keepdims=True)
    floor = PSEUDOCOUNT / 20
    observed = (values / np.where(is_shallow, totals, scales)).mean(axis=0)
    return np.asarray((observed + floor) / (mixtures.mean(axis=0) + floor))


class _Prediction(NamedTuple):
    amounts: np.ndarray
    profiles: np.ndarray  # (n_types, n_genes), or with a leading axis of samples if they move.
    factors: np.ndarray  # (n_samples, n_genes): e exp(b . x).
    expected: np.ndarray
    score_slopes: np.ndarray  # (n_samples, n_factors, n_genes): the derivative of sum_k u P by z.


class _Posterior:
    """The log posterior of some samples. Their parameters are log u less its offsets, z, b and log s^2."""

    def __init__(self, values: np.ndarray, reads: np.ndarray, prior_amounts: np.ndarray, model: MixtureModel) -> None:
        self.model, self.reads, self.prior_amounts = model, reads, prior_amounts
        self.pseudocounts = PSEUDOCOUNT * np.maximum(reads, 1)
        self.logs = self.targets = np.log(values + self.pseudocounts)
        self.variances = np.zeros(values.shape)
        self.type_count = k = len(model.profiles)
        factor_count = 0 if model.response is None else model.response.loadings.shape[1]
        self.scores, self.slopes = slice(k, k + factor_count), slice(k + factor_count, -1)
        sds = np.concatenate([np.full(k, model.amount_sd), np.ones(factor_count), model.slope_sds, [_LOG_VARIANCE_SD]])
        self.prior = np.diag(sds**-2)
        self.prior[:k, :k] -= (1 - 1e-4) / k / model.amount_sd**2
        self.covariates = model.covariates.astype(np.float32)

    def fit_samples(self) -> MixtureFit:
        """Start from the prior means, and fit twice: a pilot, and then with the variances that it implies."""
        rows, k = np.arange(len(self.logs)), self.type_count
        parameters = np.zeros((len(rows), len(self.prior)))
        expected = self.predict_mixtures(rows, parameters).expected
        totals = np.exp(self.logs).sum(axis=1) / expected.sum(axis=1)
        self.prior_amounts = self.prior_amounts * totals[:, None]
        for _ in range(2):
            self.fix_variances(parameters)
            parameters, curvature, converged, objective = self.find_mode(parameters)
        prediction = self.predict_mixtures(rows, parameters)
        residuals = self.targets - np.log(prediction.expected + self.pseudocounts)
        variances = np.exp(parameters[:, -1:]) + self.variances
        centring = np.eye(len(self.prior))[: self.scores.stop]
        centring[:k, :k] -= 1 / k
        return MixtureFit(
            amounts=prediction.amounts,
            scores=parameters[:, self.scores],
            covariance=centring @ np.linalg.inv(curvature) @ centring.T,
            expected=prediction.expected,
            residuals=residuals,
            precisions=(DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM * variances + residuals**2),
            scale=np.sqrt(np.exp(parameters[:, -1]) + _MIN_VARIANCE),
            converged=converged,
            objective=objective,
        )

    def predict_mixtures(self, rows: np.ndarray, parameters: np.ndarray) -> _Prediction:
        """Compute the mixtures of the samples `rows`."""
        model, amounts = self.model, self.prior_amounts[rows] * np.exp(parameters[:, : self.type_count])
        factors = model.gene_effects * np.exp(parameters[:, self.slopes] @ model.covariates)
        if model.response is None:
            no_slopes = np.empty((len(rows), 0, factors.shape[1]))
            return _Prediction(amounts, model.profiles, factors, factors * (amounts @ model.profiles), no_slopes)
        profiles, slopes = model.response.shift_profiles(model.profiles, parameters[:, self.scores])
        score_slopes = np.einsum("nkg,kfg->nfg", amounts[:, :, None] * slopes, model.response.loadings)
        return _Prediction(amounts, profiles, factors, factors * np.vecmat(amounts, profiles), score_slopes)

    def fix_variances(self, parameters: np.ndarray) -> None:
        """Evaluate v, and the bias of the log of a small count, at `parameters`."""
        model, (amounts, profiles, factors, expected, _) = (
            self.model,
            self.predict_mixtures(np.arange(len(parameters)), parameters),
        )
        if model.response is None:
            from_profiles = amounts**2 @ (profiles**2 * model.log_variances)
        else:
            scores = parameters[:, self.scores]
            moved = model.response.compute_variance(model.profiles, model.log_variances, profiles, scores)
            from_profiles = np.vecmat(amounts**2, moved)
        squares = (expected + self.pseudocounts) ** 2
        from_counting = self.reads * expected / squares
        self.variances = from_profiles * factors**2 / squares + from_counting + _MIN_VARIANCE
        self.targets = self.logs + from_counting / 2

    def find_mode(self, start: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the mode, the curvature there, whether each sample converged, and the trace of the objective."""
        count, parameters, steps = len(start), start.copy(), np.zeros(start.shape)
        best, trace = np.full(count, -np.inf), np.empty((count, MAX_ITERATIONS))
        curvatures, gains, active = np.empty((count, *self.prior.shape)), np.full(count, np.inf), np.arange(count)
        for iteration in range(MAX_ITERATIONS):
            objective, gradient, curvature = self.evaluate_objective(active, parameters[active] + steps[active])
            is_accepted = objective >= best[active]
            accepted = active[is_accepted]
            parameters[accepted] += steps[accepted]
            best[accepted], curvatures[accepted] = objective[is_accepted], curvature[is_accepted]
            trace[:, iteration:] = best[:, None]
            newton = np.linalg.solve(curvature[is_accepted], gradient[is_accepted, :, None])[..., 0]
            gains[accepted] = np.vecdot(newton, gradient[is_accepted])
            # The curvature is block diagonal, so the step of the variance can be limited separately.
            newton[:, :-1] /= np.maximum(1, np.abs(newton[:, :-1]).max(axis=1, keepdims=True) / _MAX_STEP)
            steps[active] /= 2
            steps[accepted] = newton.clip(-_MAX_STEP, _MAX_STEP)
            active = active[(gains[active] > TOLERANCE) & (np.abs(steps[active]).max(axis=1) > _MIN_STEP)]
            if not len(active):
                break
        return parameters, curvatures, ~np.isin(np.arange(count), active), trace

    def evaluate_objective(self, rows: np.ndarray, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log posterior, its gradient, and a positive definite approximation of its negative Hessian."""
        nu, k = DEGREES_OF_FREEDOM, self.type_count
        amounts, profiles, factors, expected, score_slopes = self.predict_mixtures(rows, parameters)
        shifted, own_variance = expected + self.pseudocounts[rows], np.exp(parameters[:, -1:])
        residuals, variances = self.targets[rows] - np.log(shifted), own_variance + self.variances[rows]
        denominators = nu * variances + residuals**2
        prior_gradient = parameters @ self.prior
        objective = (nu * np.log(variances) - (nu + 1) * np.log(denominators)).sum(axis=1) / 2
        objective -= np.vecdot(parameters, prior_gradient) / 2

        weights, by_mixture, by_slope = (nu + 1) / denominators, factors / shifted, expected / shifted
        weighted, variance_shares = weights * residuals, own_variance / variances
        on_mixture = weighted * by_mixture
        on_amounts = amounts * (on_mixture @ profiles.T if profiles.ndim == 2 else np.matvec(profiles, on_mixture))
        on_variance = np.vecdot(weighted * residuals - 1, variance_shares)[:, None] / 2
        on_slopes = (weighted * by_slope) @ self.model.covariates.T
        gradient = np.hstack([on_amounts, np.matvec(score_slopes, on_mixture), on_slopes, on_variance])

        # Only the gradient decides where the steps end, so the curvature can be in single precision. Its weights lie
        # midway between those of reweighted least squares, which is slow, and of Fisher scoring, which overshoots.
        roots = np.sqrt((weights + (nu + 1) / (nu + 3) / variances) / 2)
        jacobian = np.empty((len(rows), len(self.prior) - 1, expected.shape[1]), dtype=np.float32)
        blocks = np.split(jacobian, [k, self.scores.stop], axis=1)
        for block, slopes, factor in zip(
            blocks, (profiles, score_slopes, self.covariates), (by_mixture, by_mixture, by_slope), strict=True
        ):
            np.multiply(slopes.astype(np.float32, copy=False), (roots * factor).astype(np.float32)[:, None], out=block)
        units = np.hstack([amounts, np.ones((len(rows), jacobian.shape[1] - k))])
        curvature, diagonal = np.zeros((len(rows), *self.prior.shape)), np.arange(len(self.prior))
        curvature[:, :-1, :-1] = (jacobian @ jacobian.mT) * units[:, :, None] * units[:, None]
        curvature[:, -1, -1] = nu / (nu + 3) * np.vecdot(variance_shares, variance_shares) / 2
        curvature[:, diagonal, diagonal] *= 1 + 1e-5  # Outweighs the rounding error.
        # A parameter that is pushed towards minus infinity has the curvature of exp, which Gauss-Newton leaves out.
        curvature[:, diagonal[:k], diagonal[:k]] += np.maximum(-on_amounts, 0)
        curvature[:, -1, -1] += np.maximum(-on_variance[:, 0], 0)
        return objective, gradient - prior_gradient, curvature + self.prior
