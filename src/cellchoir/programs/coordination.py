"""How closely the cell types move together within one program."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from cellchoir.design.donors import resolve_donors
from cellchoir.errors import join_words
from cellchoir.factor_model.initialization import compute_column_basis
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.columns import require_column
from cellchoir.options import document_parameters
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables
from cellchoir.stats.multiple_testing import MAX_FDR, adjust_p_values
from cellchoir.stats.threads import limit_blas_threads, map_in_threads

_MIN_SHARED_SAMPLES = 4
_PERMUTATION_COUNT = 999
# With this many samples, fewer permutations do: a multicellular factor exceeds all of them.
_MANY_SAMPLES, _FEW_PERMUTATIONS = 200, 199
_POWER_ITERATIONS = 12
# A view shows a factor if its own component correlates with the scores at least this much.
_MIN_CORRELATION = 0.5


def coordination(model: FactorModel, factor: str) -> pd.DataFrame:
    """Correlate the scores that each view gives a factor on its own, as views x views.

    A view's loadings were fitted to the shared scores, so scoring the same samples would make even noise agree. Each
    sample is therefore scored with loadings refitted without it. Pairs that share under four samples are NaN.
    """
    require_column(model.scores.columns, factor, option="factor", where="The model")
    return pd.DataFrame({view: _compute_held_out_scores(model, view, factor) for view in model.views}).corr(
        min_periods=_MIN_SHARED_SAMPLES
    )


def _compute_held_out_scores(model: FactorModel, view: str, factor: str) -> pd.Series:
    # The views share other factors too, and would agree through those.
    residuals, precision = model.compute_residuals(view, model.scores.columns.drop(factor))
    root = np.sqrt(precision / np.maximum(precision.mean(axis=0), 1e-300))
    y, row_scales = np.nan_to_num(residuals.to_numpy()) * root, np.maximum(root.mean(axis=1), 1e-6)
    y /= np.maximum(y.std(axis=0), 1e-300)
    z = model.scores.loc[residuals.index, factor].to_numpy()
    # Without sample n, the others' centred scores z_m + z_n / (N - 1) weight their similarity to it.
    similarity, z = y @ y.T * row_scales / row_scales[:, None], z - np.average(z, weights=row_scales**2)
    np.fill_diagonal(similarity, 0)
    shift = z * row_scales**2 / np.maximum((row_scales**2).sum() - row_scales**2, 1e-12)
    return pd.Series(similarity @ z + similarity.sum(axis=1) * shift, residuals.index)


@document_parameters
def run_multicellular_tests(model: FactorModel, *, donor: str | None = None, seed: int = 0) -> pd.DataFrame:
    """Test whether the cell types agree on each factor more than they do with their samples permuted.

    Each cell type's version of a factor is the first principal component of its view less the other factors, so it is
    estimated without the other views. Samples are permuted within studies, and a donor's samples stay together.

    Returns
    -------
    A row per `factor`: the `views` whose component correlates with its scores at 0.5 or more, their number `n_views`,
    the mean correlation between those as `agreement`, `p_value`, `p_adjusted`, and whether it is `multicellular`.
    """
    rng, (sample_count, factor_count) = np.random.default_rng(seed), model.scores.shape
    donors = resolve_donors(model.samples, donor, study=model.settings["study"], dropped=model.dropped)
    names, rows = pd.Index(model.cell_types), []
    with limit_blas_threads():
        components, correlations = (
            np.zeros((factor_count, len(names), sample_count), "f"),
            np.zeros((factor_count, len(names))),
        )
        seeded = list(zip(names if factor_count else [], rng.spawn(len(names)), strict=False))
        for m, found in enumerate(map_in_threads(lambda pair: _compute_view_components(model, *pair), seeded)):
            indices = model.scores.index.get_indexer(model.views[names[m]].index)
            components[:, m, indices], correlations[:, m] = found
        count = _PERMUTATION_COUNT if sample_count < _MANY_SAMPLES else _FEW_PERMUTATIONS
        permutations = _draw_permutations(model.studies, donors, (count, len(names)), rng)
        for factor, own, r in zip(model.scores, components, correlations, strict=True):
            is_shown, p_value, agreement = r >= _MIN_CORRELATION, 1.0, np.nan
            if is_shown.sum() > 1:
                # The null takes all views, since those that show the factor were selected for their agreement.
                others = compute_column_basis(model.scores.drop(columns=factor).to_numpy(np.float32))
                null = _measure_agreement(own[np.arange(len(names))[:, None], permutations], others)
                p_value = (1 + np.sum(null >= _measure_agreement(own[is_shown], others))) / (count + 1)
                pairs = pd.DataFrame(own[is_shown].T).replace(0, np.nan).corr(min_periods=_MIN_SHARED_SAMPLES)
                agreement = pd.Series(pairs.to_numpy()[np.triu_indices(len(pairs), 1)]).mean()
            rows.append((factor, ", ".join(names[is_shown]), is_shown.sum(), agreement, p_value))
    table = pd.DataFrame(rows, columns=["factor", "views", "n_views", "agreement", "p_value"])
    table["p_adjusted"] = adjust_p_values(table["p_value"].to_numpy(float))
    return table.assign(multicellular=table["p_adjusted"] < MAX_FDR)


@dataclass(frozen=True, kw_only=True)
class MulticellularAnalysis(Analysis):
    """`run_multicellular_tests`, for a model of several cell types."""

    TITLE = "Agreement between cell types"
    CAPTIONS: ClassVar = {
        "multicellular_tests": "Whether the cell types agree on each factor more than with their samples permuted."
    }
    METHODS_TEXT = "Factors were called multicellular by a permutation test of the cell types' own components."

    def run(self, context: AnalysisContext) -> Tables:
        """Test each factor."""
        model, donor = context.model, context.design.options.donor
        if len(model.cell_types) < 2 or model.scores.columns.empty:
            return {}
        return {"multicellular_tests": run_multicellular_tests(model, donor=donor, seed=context.seed)}

    @classmethod
    def summarize(cls, model: FactorModel) -> Iterator[str]:
        """Name the multicellular factors."""
        table = model.analyses["multicellular_tests"]
        names = table.loc[table["multicellular"], "factor"]
        subject = "no factor" if names.empty else "all factors" if len(names) == len(table) > 1 else join_words(names)
        yield f"Multicellular (the cell types agree more than with permuted samples): {subject}."


def _compute_view_components(model: FactorModel, view: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a view's own version of each factor, (K, n), and its correlation with the scores, (K,)."""
    residuals, precision = model.compute_residuals(view, model.scores.columns)
    precision = np.where(precision > 0, 1 / _compute_marginal_variances(model, view), 0)
    e = np.sqrt(precision, dtype=np.float32)
    feature_scales = np.sqrt(precision.mean(axis=0))
    root = (e @ (1 / np.maximum(feature_scales, 1e-30)).astype(np.float32))[:, None] / len(feature_scales)
    # Each factor's matrix is e + a b', the whitened residuals with that factor's term put back.
    np.multiply(e, residuals.to_numpy(np.float32), out=e, where=e > 0)
    a = (root * model.scores.loc[residuals.index].to_numpy()).astype(np.float32)
    b = (feature_scales[:, None] * model.loadings.loc[view].to_numpy()).astype(np.float32)
    means = pd.get_dummies(model.studies[residuals.index], dtype=float).to_numpy() * root
    means = (means / np.maximum(np.linalg.norm(means, axis=0), 1e-300)).astype(np.float32)
    a -= means @ (means.T @ a)
    # A start at the scores would make a view of noise resemble the others.
    u = rng.standard_normal(a.shape, dtype=np.float32)
    for _ in range(_POWER_ITERATIONS):
        v = (u.T @ e).T + b * (a * u).sum(axis=0)
        u = e @ v + a * (b * v).sum(axis=0)
        u -= means @ (means.T @ u)
        u /= np.maximum(np.linalg.norm(u, axis=0), 1e-30)
    r = (a * u).sum(axis=0) / np.maximum(np.linalg.norm(a, axis=0), 1e-30)
    return (u * np.where(r < 0, -1, 1)).T, np.abs(r)


def _compute_marginal_variances(model: FactorModel, view: str) -> np.ndarray:
    """Return each value's variance (n, D), estimated without the scores.

    The fitted noise is lowest in the genes and profiles that happen to follow the scores, so whitening by it would
    make every view resemble them.
    """
    studies = model.studies[model.views[view].index]
    if view in model.sampling_variances:
        return np.asarray(model.sampling_variances[view].to_numpy() + model.dispersion[view][studies].to_numpy().T)
    return np.asarray((model.centred(view) ** 2).groupby(studies).transform("mean").to_numpy().clip(1e-30))


def _draw_permutations(
    studies: pd.Series, donors: pd.Series | None, shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """Permute donors of one study with equally many samples, and the samples of each. Shape (*shape, N)."""
    codes = np.arange(len(studies)) if donors is None else pd.factorize(donors)[0]
    table = pd.DataFrame({"study": studies.to_numpy(), "size": np.bincount(codes)[codes], "donor": codes})
    permutations = np.empty((*shape, len(studies)), dtype=np.int32)
    for _, group in table.sort_values("donor").groupby(["study", "size"]):
        blocks = group.index.to_numpy().reshape(-1, group["size"].iloc[0])
        order = rng.permuted(np.broadcast_to(np.arange(len(blocks)), (*shape, len(blocks))), axis=-1)
        permutations[..., blocks] = rng.permuted(blocks[order], axis=-1)
    return permutations


def _measure_agreement(components: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Sum t^8 over the pairs of views in (..., M, N), where t is the sum of their products over its standard error.

    That t does not depend on which samples a pair shares, or on their noise. The high power lets one pair that
    agrees strongly count among many that do not. The orthonormal `others` (N, any) are regressed out first: the
    views' components all avoid the other factors, which brings them closer than permuted ones would be.
    """
    components = (components - components @ others @ others.T) * (components != 0)
    squares = components * components
    t_squared = (components @ components.mT) ** 2 / np.maximum(squares @ squares.mT, 1e-30)
    return np.asarray(np.square(np.square(np.triu(t_squared, 1))).sum(axis=(-2, -1)))
