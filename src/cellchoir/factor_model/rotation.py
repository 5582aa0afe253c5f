"""The linear map of the factors that most raises the bound.

Z -> Z R and W -> W R^-T leave the fitted values alone, so coordinate updates crawl along these directions, and
yet they decide which factors come out. Optimising R directly (after Luttinen and Ilin 2010) needs no data.
"""

from dataclasses import dataclass

import numpy as np

_EPSILON = 1e-30
_MAX_STEP = 0.5
_MIN_CURVATURE = 0.003


@dataclass(frozen=True)
class Moments:
    """The sums through which the bound depends on R, for M views, G studies and K factors.

    With v and s the posterior variances of Z and W, and sums over observed entries:

    Attributes
    ----------
    zz_by_s, v_by_s
        (M, K, K, K) and (M, K): sum_nd tau_d s_dk z_n z_n' and sum_nd tau_d s_dk v_nk in each view.
    ww_by_v
        (K, K, K): sum_nd tau_d v_nk w_d w_d' over all views.
    ww, s, n_features
        (M, K, K, K), (M, K) and (M, 1): sum_d lambda_dk w_d w_d', sum_d lambda_dk s_dk and D in each view.
    zz, v, n_samples
        (G, K, K), (G, K) and (G, 1): sum_n z_n z_n', sum_n v_nk and N in each study.
    """

    zz_by_s: np.ndarray
    v_by_s: np.ndarray
    ww_by_v: np.ndarray
    ww: np.ndarray
    s: np.ndarray
    n_features: np.ndarray
    zz: np.ndarray
    v: np.ndarray
    n_samples: np.ndarray


class Rotation:
    """A map R with its cost, which is -2 ELBO up to a constant, and the prior precisions that suit it.

    With r_k and u_k the columns of R and R^-T, both precisions profiled out, and s_dk rescaled by the best c_mk::

        cost = sum_mk [c_mk (r_k' zz_by_s_mk r_k + v_by_s_mk) + D_m log(u_k' ww_mk u_k / c_mk + s_mk)]
               + sum_k u_k' ww_by_v_k u_k + sum_gk N_g log(r_k' zz_g r_k + v_gk)
    """

    def __init__(self, moments: Moments, forward: np.ndarray) -> None:
        m = self._moments = moments
        self.forward, self.inverse = forward, np.linalg.inv(forward)
        r, u = forward.T, self.inverse
        a = np.vecdot(np.matvec(m.zz_by_s, r), r) + m.v_by_s
        w = np.maximum(np.vecdot(np.matvec(m.ww, u), u), _EPSILON)
        z = np.vecdot(r @ m.zz, r) + m.v
        # The positive root of a s c^2 + a w c = D w, in the form that stays accurate as w goes to 0.
        self._c = 2 * m.n_features / (a + np.sqrt(a * (a + 4 * m.n_features * m.s / w)))
        w += self._c * m.s
        self.loading_precision, self.score_precision = m.n_features / w, m.n_samples / z
        self.cost = float(
            (self._c * a + m.n_features * np.log(w / self._c)).sum()
            + np.vdot(np.matvec(m.ww_by_v, u), u)
            + (m.n_samples * np.log(z)).sum()
        )

    def compute_derivatives(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Differentiate half the cost with respect to E in R (I + E), at E = 0.

        Returns three (K, K) arrays: the gradient, the curvature of each E_jk, and its coupling with E_kj.
        The other second derivatives vanish for uncorrelated factors.
        """
        m, r, u = self._moments, self.forward, self.inverse
        p = np.einsum("mk,mkij->kij", self._c, m.zz_by_s) + np.einsum("gk,gij->kij", self.score_precision, m.zz)
        q = m.ww_by_v + np.einsum("mk,mkij->kij", self.loading_precision, m.ww)
        p, q = r.T @ p @ r, u @ q @ u.T
        gradient = np.einsum("kjk->jk", p) - np.einsum("jjk->jk", q)
        diagonal = np.einsum("kkk->k", q)
        return gradient, np.einsum("kjj->jk", p) + np.einsum("jkk->jk", q), diagonal[:, None] + diagonal


def optimize_rotation(moments: Moments, free: np.ndarray, *, max_steps: int, tol: float) -> Rotation:
    """Lower the cost from R = I by L-BFGS, preconditioned pair by pair. No step that raises it is taken.

    `free` is a symmetric (K, K) mask of the pairs that may mix.
    """
    identity = np.eye(moments.v.shape[1])
    current = Rotation(moments, identity)
    # A factor's scale is set in closed form afterwards.
    free = free * (1 - identity)
    history: list[tuple[np.ndarray, np.ndarray, float]] = []
    last = None
    for _ in range(max_steps):
        gradient, curvature, coupling = current.compute_derivatives()
        gradient *= free
        if last is not None:
            displacement, change = last[0], gradient - last[1]
            if (product := float(np.vdot(displacement, change))) > 0:
                history.append((displacement, change, product))
        step = -_apply_inverse_hessian(gradient, curvature, coupling, history)
        size = np.abs(step).max()
        if size < tol:
            break
        step *= min(1, _MAX_STEP / np.linalg.norm(step, axis=0).max())
        for _ in range(4):
            trial = Rotation(moments, current.forward @ (identity + step))
            if trial.cost < current.cost:
                break
            step /= 3
        else:
            break
        current, last = trial, (step, gradient)
    return current


def _apply_inverse_hessian(
    gradient: np.ndarray,
    curvature: np.ndarray,
    coupling: np.ndarray,
    history: list[tuple[np.ndarray, np.ndarray, float]],
) -> np.ndarray:
    """Apply the L-BFGS inverse Hessian, built on the 2 x 2 blocks of each pair (E_jk, E_kj), to the gradient."""
    coefficients = []
    for displacement, change, product in reversed(history):
        coefficients.append(np.vdot(displacement, gradient) / product)
        gradient = gradient - coefficients[-1] * change
    # Two factors with the same profile across views can turn freely: keep their block positive definite.
    curvature_product = curvature * curvature.T + _EPSILON
    coupling = np.minimum(coupling, (1 - _MIN_CURVATURE) * np.sqrt(curvature_product))
    step: np.ndarray = (curvature.T * gradient - coupling * gradient.T) / (curvature_product - coupling**2)
    for (displacement, change, product), coefficient in zip(history, reversed(coefficients), strict=True):
        step += (coefficient - np.vdot(change, step) / product) * displacement
    return step


def compute_varimax_rotation(loadings: np.ndarray, *, max_iter: int = 100, tol: float = 1e-6) -> np.ndarray:
    """Return the orthogonal (K, K) matrix that maximises the variance of the squares of `loadings` (D, K)."""
    rotation, criterion = np.eye(loadings.shape[1]), 0.0
    for _ in range(max_iter):
        rotated = loadings @ rotation
        squares = rotated * rotated
        left, singular_values, right = np.linalg.svd(loadings.T @ (rotated * (squares - squares.mean(axis=0))))
        rotation, previous, criterion = left @ right, criterion, singular_values.sum()
        if criterion <= previous * (1 + tol):
            break
    return rotation
