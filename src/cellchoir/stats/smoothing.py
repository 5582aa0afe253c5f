"""Smooth curves through scatter plots: local regression, splines and densities."""

import numpy as np

_N_ANCHORS = 200
_BLOCK_SIZE = 1 << 16


def compute_tricube_weights(distance: np.ndarray) -> np.ndarray:
    """Compute (1 - d^3)^3 for distances d from 0 to 1, and 0 beyond."""
    inner = np.maximum(1 - distance * distance * distance, 0)
    weights: np.ndarray = inner * inner * inner
    return weights


def build_natural_spline_basis(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Span the cubic splines that are linear beyond the outer `knots` (sorted, distinct); shape (n, n_knots)."""
    if len(knots) < 2:
        return np.ones((len(x), 1))
    t, inner = ((values - knots[0]) / (knots[-1] - knots[0]) for values in (x, knots[:-1, None]))
    past, past_end = np.maximum(t - inner, 0), np.maximum(t - 1, 0)
    cubes = (past * past * past - past_end * past_end * past_end) / (1 - inner)
    return np.vstack([np.ones_like(t), t, cubes[:-1] - cubes[-1]]).T


def estimate_kernel_density(x: np.ndarray) -> np.ndarray:
    """Estimate the density at each of `x`, up to a factor, with a Gaussian kernel and Silverman's bandwidth."""
    if not np.ptp(x):
        return np.ones(len(x))
    deviation = x.std(ddof=1)
    spread = min(deviation, np.ptp(np.quantile(x, [0.25, 0.75])) / 1.34) or deviation
    bandwidth = 0.9 * spread * len(x) ** -0.2
    n_bins = 512
    grid, width = np.linspace(x.min() - 4 * bandwidth, x.max() + 4 * bandwidth, n_bins, retstep=True)
    bins, share = np.divmod((x - grid[0]) / width, 1)
    lower = bins.astype(np.intp)
    mass = np.bincount(lower, 1 - share, n_bins + 1) + np.bincount(lower + 1, share, n_bins + 1)
    kernel = np.exp(-0.5 * (np.arange(1 - n_bins, n_bins) * width / bandwidth) ** 2)
    density: np.ndarray = np.interp(x, grid, np.convolve(kernel, mass[:n_bins], mode="valid"))
    return density


def compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the value with half the weight on either side."""
    order = np.argsort(values)
    cumulative = weights[order].cumsum()
    middle = [cumulative.searchsorted(cumulative[-1] / 2, side) for side in ("left", "right")]
    return float(values[order[middle]].mean())


def fit_weighted_lowess(x: np.ndarray, y: np.ndarray, weights: np.ndarray, *, span: float = 0.3) -> np.ndarray:
    """Smooth y against sorted x by robust local lines (Cleveland 1979) with prior weights. Shapes are (n,).

    A line is fitted at about 200 anchors, each to the nearest points that hold `span` of the total weight, and the fit
    is interpolated between them. Three more rounds give less weight to points with large residuals.
    """
    anchors = _select_anchors(x)
    radii = _find_window_radii(x, weights, anchors, span * weights.sum())
    # Neighbouring anchors share most of their windows, so a batch of them is one small dense matrix.
    batch_size = max(_BLOCK_SIZE // len(x), 8)
    batches = []
    for start in range(0, len(anchors), batch_size):
        centre, radius = anchors[start : start + batch_size], radii[start : start + batch_size]
        window = slice(
            x.searchsorted((centre - radius).min(), "left"), x.searchsorted((centre + radius).max(), "right")
        )
        batches.append((window, compute_tricube_weights(np.abs(x[window] - centre[:, None]) / radius[:, None])))

    t, at = x - x.mean(), anchors - x.mean()
    terms = np.column_stack([np.ones_like(t), t, t * t, y, t * y]) * weights[:, None]
    robust_terms, at_anchors = terms, np.interp(anchors, x, y)
    for _ in range(4):
        sums = np.vstack([kernel @ robust_terms[window] for window, kernel in batches]).T
        # An anchor whose whole window has been rejected keeps its earlier value.
        has_weight = sums[0] > 0
        mean_t, mean_tt, mean_y, mean_ty = sums[1:, has_weight] / sums[0, has_weight]
        spread = mean_tt - mean_t**2
        slope = np.divide(mean_ty - mean_t * mean_y, spread, out=np.zeros_like(spread), where=spread > 1e-11)
        at_anchors[has_weight] = mean_y + slope * (at[has_weight] - mean_t)
        fitted: np.ndarray = np.interp(x, anchors, at_anchors)
        residuals = np.abs(y - fitted)
        limit = 6 * compute_weighted_median(residuals, weights)
        if limit <= 1e-7 * np.ptp(residuals):
            break
        robust_terms = terms * (np.maximum(1 - (residuals / limit) ** 2, 0) ** 2)[:, None]
    return fitted


def _select_anchors(x: np.ndarray) -> np.ndarray:
    """Pick about 200 of sorted x, evenly spaced except across gaps."""
    if len(x) <= _N_ANCHORS:
        return np.unique(x)
    # Each of the widest gaps takes one anchor; the remaining anchors divide the remaining range.
    covered = np.sort(np.diff(x)).cumsum()[: -_N_ANCHORS - 1 : -1]
    spacing = (covered / np.arange(_N_ANCHORS, 0, -1)).min()
    anchors = [x[0]]
    while (following := x.searchsorted(anchors[-1] + spacing, "right")) < len(x):
        anchors.append(x[following])
    return np.unique([*anchors, x[-1]])


def _find_window_radii(x: np.ndarray, weights: np.ndarray, anchors: np.ndarray, target: float) -> np.ndarray:
    """Bisect for the smallest distance from each anchor within which the weights reach `target`."""
    cumulative = np.concatenate([[0], weights.cumsum()])
    low, high = np.zeros(len(anchors)), np.full(len(anchors), np.ptp(x) + 1)
    for _ in range(32):
        radius = (low + high) / 2
        window_weight = (
            cumulative[x.searchsorted(anchors + radius, "right")] - cumulative[x.searchsorted(anchors - radius)]
        )
        low, high = np.where(window_weight < target, radius, low), np.where(window_weight < target, high, radius)
    # Approaching from below leaves the farthest point with a weight of exactly zero.
    return np.maximum(low, 1e-9)


def fit_penalised_spline(x: np.ndarray, y: np.ndarray, *, rank: int) -> np.ndarray:
    """Fit a thin plate regression spline (Wood 2003) with `rank` coefficients and return it at x. Shapes are (n,).

    The basis is a line and the leading eigenvectors of the kernel |x - x'|^3. The penalty on curvature minimises
    generalised cross-validation, n RSS / (n - effective degrees of freedom)^2. Too few points get only the line.
    """
    t = (x - x.mean()) / (x.std() or 1)
    line = np.column_stack([np.ones_like(t), t])
    linear_fit: np.ndarray = line @ np.linalg.lstsq(line, y)[0]
    # The kernel is taken between distinct x. Its leading eigenvectors are smooth, so 100 bins approximate them.
    distinct = np.unique(t.round(10))
    positions = np.rint(99 * (distinct - distinct[0]) / (np.ptp(distinct) or 1))
    _, bins, sizes = np.unique(positions, return_inverse=True, return_counts=True)
    if len(sizes) <= rank:
        return linear_fit
    knots, root_sizes = np.bincount(bins, distinct) / sizes, np.sqrt(sizes)[:, None]
    values, vectors = np.linalg.eigh(root_sizes * np.abs(knots[:, None] - knots) ** 3 * root_sizes.T)
    leading = np.argsort(-np.abs(values))[:rank]
    values, vectors = values[leading], root_sizes * vectors[:, leading]
    # The kernel is a penalty only on coefficients that are orthogonal to lines.
    free = np.linalg.svd(np.vstack([np.ones_like(knots), knots]) @ vectors).Vh[2:].T
    whitened = np.linalg.solve(np.linalg.cholesky(free.T @ (values[:, None] * free)), (vectors @ free).T).T
    distance = np.abs(t[:, None] - knots)
    curves = (distance * distance * distance) @ whitened
    u, singular, _ = np.linalg.svd(curves - line @ np.linalg.lstsq(line, curves)[0], full_matrices=False)

    effects = u.T @ y
    penalties = np.geomspace(1e-6 * singular[-1] ** 2, 1e6 * singular[0] ** 2, 2000)
    shrinkage = singular**2 / (singular**2 + penalties[:, None])
    rss = np.sum((y - linear_fit - u @ effects) ** 2) + (1 - shrinkage) ** 2 @ effects**2
    best = np.argmin(rss / (len(x) - 2 - shrinkage.sum(axis=1)) ** 2)
    fitted: np.ndarray = linear_fit + u @ (shrinkage[best] * effects)
    return fitted
