"""Each spot's mixing weights under a multinomial likelihood and a Dirichlet prior, from its non-zero counts."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from cellchoir.stats.compiled import compile_kernel
from cellchoir.stats.threads import map_in_threads

type _Csr = tuple[np.ndarray, np.ndarray, np.ndarray]

_CHUNK_SIZE = 256
_MAX_EXTRAPOLATION = 30.0


class Components(NamedTuple):
    """The distributions that a spot mixes."""

    gene_indices: np.ndarray  # (n_columns,): the gene of each column of the counts, or -1 to ignore it.
    weights: np.ndarray  # (n_genes,): the weight w_g of each gene's counts in the likelihood.
    profiles: np.ndarray  # (n_genes, n_types), positive: phi_gk, with sum_g w_g phi_gk = 1.


def solve_spots(
    counts: sparse.csr_array,
    components: Components,
    priors: np.ndarray,
    start: np.ndarray,
    *,
    tolerance: float = 3e-4,
    max_iter: int = 40,
) -> tuple[np.ndarray, np.ndarray]:
    """Maximize sum_g w_g y_g log(sum_k phi_gk theta_k) + sum_k alpha_k log theta_k over each spot's simplex.

    The objective is concave. Its maximum is the posterior mode of the log-ratios, which equals the posterior mean of
    theta if the types share no genes, or all of them. EM steps are accelerated by SQUAREM (Varadhan and Roland 2008)
    until a cycle of three changes no weight by `tolerance`.
    priors (alpha), start: (n_spots, n_types) or (n_types,), positive.

    Returns
    -------
    theta (n_spots, n_types), and each spot's weighted count sum_g w_g y_g.
    """
    shape = counts.shape[0], components.profiles.shape[1]
    theta, alpha = (np.array(np.broadcast_to(values, shape), np.float32, order="C") for values in (start, priors))
    totals = np.empty(len(theta))
    data, indices = counts.data.astype(np.float32, copy=False), counts.indices.astype(np.int32, copy=False)
    indptr, gene_indices = counts.indptr.astype(np.int64), components.gene_indices.astype(np.int32)
    arrays = gene_indices, components.weights.astype(np.float32), np.ascontiguousarray(components.profiles, np.float32)

    def solve_chunk(first: int) -> None:
        rows = slice(first, first + _CHUNK_SIZE)
        chunk = data, indices, indptr[first : first + _CHUNK_SIZE + 1]
        totals[rows] = _solve_rows(chunk, arrays, alpha[rows], theta[rows], (tolerance, max_iter))

    map_in_threads(solve_chunk, range(0, len(theta), _CHUNK_SIZE))
    return theta, totals


def compute_posterior_variance(
    counts: sparse.csr_array, components: Components, priors: np.ndarray, theta: np.ndarray
) -> float:
    """Return sum_k Var(theta_k) by Laplace's approximation in log-ratios, averaged over the spots.

    The columns of `counts` are the genes of `components`. priors: (n_types,). theta: from `solve_spots`.
    """
    variances = []
    for first, last, mode in zip(counts.indptr[:-1], counts.indptr[1:], theta.astype(float), strict=True):
        genes = counts.indices[first:last]
        profiles = components.profiles[genes]
        scaled = profiles * (np.sqrt(counts.data[first:last] * components.weights[genes]) / (profiles @ mode))[:, None]
        precision = scaled.T @ scaled * np.outer(mode, mode) + np.diag(priors)
        jacobian = np.diag(mode) - np.outer(mode, mode)
        variances.append(np.vdot(jacobian, np.linalg.solve(precision, jacobian)))
    return float(np.mean(variances))


@compile_kernel(fastmath=True)
def _solve_rows(
    counts: _Csr, components: _Csr, alpha: np.ndarray, theta: np.ndarray, stop: tuple[float, int]
) -> np.ndarray:
    (data, indices, indptr), (gene_indices, weights, profiles), (tolerance, max_iter) = counts, components, stop
    type_count, capacity = profiles.shape[1], 1
    for row in range(len(theta)):
        capacity = max(capacity, indptr[row + 1] - indptr[row])
    # A spot's part of the profiles is copied by type, so that the inner loops are contiguous and stay in cache.
    local, y = np.empty((type_count, capacity), np.float32), np.empty((2, capacity), np.float32)
    steps, totals = np.empty((3, type_count), np.float32), np.zeros(len(theta))
    for row in range(len(theta)):
        size = 0
        for entry in range(indptr[row], indptr[row + 1]):
            gene = gene_indices[indices[entry]]
            if gene >= 0:
                y[0, size] = data[entry] * weights[gene]
                totals[row] += y[0, size]
                for k in range(type_count):
                    local[k, size] = profiles[gene, k]
                size += 1
        current, first, second, jump = theta[row], steps[0], steps[1], steps[2]
        for _ in range(max_iter):
            _update_weights(local, y, size, alpha[row], current, first)
            _update_weights(local, y, size, alpha[row], first, second)
            speed = curvature = 1e-30
            for k in range(type_count):
                speed += (first[k] - current[k]) ** 2 / second[k]
                curvature += (second[k] - 2 * first[k] + current[k]) ** 2 / second[k]
            length = min(max(np.sqrt(speed / curvature), 1.0), _MAX_EXTRAPOLATION)
            for k in range(type_count):
                step = 2 * length * (first[k] - current[k]) + length**2 * (second[k] - 2 * first[k] + current[k])
                jump[k] = max(current[k] + step, 0.2 * second[k])
            _update_weights(local, y, size, alpha[row], jump, first)
            change = 0.0
            for k in range(type_count):
                change = max(change, abs(first[k] - current[k]))
                current[k] = first[k]
            if change < tolerance:
                break
    return totals


@compile_kernel(fastmath=True)
def _update_weights(  # noqa: PLR0917
    local: np.ndarray, y: np.ndarray, size: int, alpha: np.ndarray, theta: np.ndarray, out: np.ndarray
) -> None:
    """Write one EM step from `theta` into `out`. y[0] holds the weighted counts, and y[1] is scratch space."""
    ratios, total = y[1], np.float32(0)
    for j in range(size):
        ratios[j] = 0
    for k in range(len(theta)):
        profile, weight = local[k], theta[k]
        for j in range(size):
            ratios[j] += weight * profile[j]
    for j in range(size):
        ratios[j] = y[0, j] / ratios[j]
    for k in range(len(theta)):
        profile, gradient = local[k], np.float32(0)
        for j in range(size):
            gradient += ratios[j] * profile[j]
        out[k] = theta[k] * gradient + alpha[k]
        total += out[k]
    for k in range(len(theta)):
        out[k] /= total
