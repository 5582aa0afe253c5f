"""NUTS for one sample, started from and scaled by the posterior's mode."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from arviz_stats.base.array import array_stats
from mici.adapters import DualAveragingStepSizeAdapter
from mici.integrators import LeapfrogIntegrator
from mici.samplers import DynamicMultinomialHMC
from mici.systems import EuclideanMetricSystem
from scipy.optimize import minimize, nnls

from cellchoir.deconvolution.methods.vscrnaseq.density import (
    N_HYPERPARAMETERS,
    Model,
    compute_energy,
    convert_to_amounts,
)

N_CHAINS = 4
MAX_R_HAT = 1.1
_GOOD_R_HAT = 1.05
_N_WARM_UP, _MAX_TREE_DEPTH = 60, 7


class Posterior(NamedTuple):
    """Draws of all chains together, and the worst diagnostics over the sampled parameters."""

    amounts: np.ndarray  # (n_draws, n_types): x = c r.
    hyperparameters: np.ndarray  # (n_draws, 3): alpha, beta and phi.
    r_hat: float
    ess: float
    n_divergent: int

    @property
    def fractions(self) -> np.ndarray:
        """The draws of r."""
        return np.asarray(self.amounts / self.amounts.sum(axis=1, keepdims=True))


def sample_posterior(model: Model, n_draws: int, rng: np.random.Generator) -> Posterior:
    """Run `N_CHAINS` chains of `n_draws` each. Chains that have not mixed run once more, scaled by their own draws."""
    steps, start = _initialize_position(model)
    mode = minimize(lambda position: compute_energy(position, steps, model)[::-1], start, jac=True, method="BFGS").x
    root = _compute_covariance_root(mode, steps, model)
    starts = rng.uniform(-2, 2, (N_CHAINS, len(mode)))
    # A chain that starts at a very high or infinite energy would not move.
    lowest = compute_energy(mode, steps, model)[1]
    for offset in starts:
        while compute_energy(mode + root @ offset, steps, model)[1] > lowest + 5 * len(mode):
            offset /= 2
    positions, n_divergent = _run_chains(model, steps, mode, root, starts=starts, n_draws=n_draws, rng=rng)
    posterior = _summarise_chains(positions, steps, n_divergent)
    if posterior.r_hat > _GOOD_R_HAT:
        root = np.linalg.cholesky(np.cov(np.concatenate(positions).T) + 0.01 * root @ root.T)
        starts = np.linalg.solve(root, (positions[:, -1] - mode).T).T
        positions, n_divergent = _run_chains(model, steps, mode, root, starts=starts, n_draws=n_draws, rng=rng)
        posterior = _summarise_chains(positions, steps, n_divergent)
    return posterior


def _initialize_position(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Return each amount's standard error and a starting position, by reweighted least squares."""
    x, phi2 = np.full(len(model.means), 1 / len(model.means)), 1.0
    for _ in range(6):
        spread = x**2 @ model.variances
        precision = 1 / (1 + model.unit * (x @ model.means) + phi2 * spread)
        x = (x + 3 * nnls((model.means * np.sqrt(precision)).T, model.y * np.sqrt(precision))[0]) / 4
        phi2 = float(np.clip(phi2 * np.mean(precision * (model.y - x @ model.means) ** 2), 1e-4, 1e2))
    steps = 1 / np.sqrt(model.means**2 @ precision + 1)
    return steps, np.concatenate([x / steps, [0, 0, np.log(phi2) / 2]])


def _compute_covariance_root(mode: np.ndarray, steps: np.ndarray, model: Model) -> np.ndarray:
    """Return a square root of the inverse Hessian. Flat directions are given the width of the whole simplex."""
    offsets = 1e-4 * np.eye(len(mode))
    hessian = (
        np.array(
            [compute_energy(mode + d, steps, model)[0] - compute_energy(mode - d, steps, model)[0] for d in offsets]
        )
        / 2e-4
    )
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    return np.asarray(vectors / np.sqrt(np.maximum(np.abs(values), 10 / (10 + mode.max() ** 2))))


def _run_chains(
    model: Model,
    steps: np.ndarray,
    centre: np.ndarray,
    root: np.ndarray,
    *,
    starts: np.ndarray,
    n_draws: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, int]:
    """Sample u, where the position is centre + root u. Returns (n_chains, n_draws, n_parameters) and divergences."""

    def evaluate_energy(u: np.ndarray) -> tuple[np.ndarray, float]:
        gradient, value = compute_energy(centre + root @ u, steps, model)
        return gradient @ root, value

    system = EuclideanMetricSystem(lambda u: evaluate_energy(u)[1], grad_neg_log_dens=evaluate_energy)
    nuts = DynamicMultinomialHMC(system, LeapfrogIntegrator(system), rng, max_tree_depth=_MAX_TREE_DEPTH)
    with _reraise_sampler_errors(), np.errstate(over="ignore", invalid="ignore"):  # A diverging path overflows.
        _, traces, statistics = nuts.sample_chains(
            _N_WARM_UP,
            n_draws,
            list(starts),
            adapters=[DualAveragingStepSizeAdapter(0.85)],
            trace_funcs=[lambda state: {"u": state.pos}],
            monitor_stats=None,
            display_progress=False,
        )
    return centre + np.array(traces["u"]) @ root.T, int(np.sum(statistics["diverging"]))


@contextmanager
def _reraise_sampler_errors() -> Iterator[None]:
    """Raise what mici only logs. After Ctrl-C it would return unfinished chains, and the next sample would start."""

    def raise_logged_error(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            raise record.exc_info[1]
        return True

    logger = logging.getLogger("mici.samplers")
    logger.addFilter(raise_logged_error)
    try:
        yield
    finally:
        logger.removeFilter(raise_logged_error)


def _summarise_chains(positions: np.ndarray, steps: np.ndarray, n_divergent: int) -> Posterior:
    z, log_hyperparameters = np.split(positions, [-N_HYPERPARAMETERS], axis=-1)
    amounts = convert_to_amounts(z, steps)
    checked = np.moveaxis(positions, -1, 0)
    with np.errstate(divide="ignore", invalid="ignore"):  # A chain that never moved has no variance.
        r_hat, ess = np.max(array_stats.rhat(checked)), np.min(array_stats.ess(checked))  # type: ignore[no-untyped-call]
    return Posterior(
        amounts=np.concatenate(amounts),
        hyperparameters=np.exp(np.concatenate(log_hyperparameters)),
        r_hat=float(np.nan_to_num(r_hat, nan=np.inf, posinf=np.inf)),
        ess=float(np.nan_to_num(ess)),
        n_divergent=n_divergent,
    )
