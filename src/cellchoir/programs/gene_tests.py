"""Which genes belong to each program: a test per view, gene and factor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from scipy import special

from cellchoir.design.donors import resolve_donors
from cellchoir.factor_model.factorisation import fit_factors
from cellchoir.factor_model.initialization import compute_column_basis
from cellchoir.factor_model.model import FactorModel
from cellchoir.options import document_parameters
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables
from cellchoir.stats.gene_regression import PRIOR_SAMPLES, GeneData, regress_genes
from cellchoir.stats.multiple_testing import adjust_p_values
from cellchoir.stats.threads import map_in_threads
from cellchoir.views.expression import iterate_expressed_views
from cellchoir.views.nuisance import build_nuisance_design
from cellchoir.views.sampling import WorkingValues, get_profile_depths

_FOLD_COUNT = 2
_COLUMN_STEP = 8
_PENDING_VIEWS = 2
_MAX_REFITTED_TERMS = 24
# Later iterations mostly rotate the factors, and the refits are rotated onto the model anyway.
_MAX_ITER = 4
_COLUMNS = ["view", "feature", "factor", "loading", "standard_error", "p_value", "p_adjusted"]


@document_parameters
def run_gene_tests(model: FactorModel, *, donor: str | None = None, seed: int = 0) -> pd.DataFrame:
    """Test each gene of the model's expression views for a loading on each factor.

    A gene that was fitted is tested against scores that were refitted without its half of the genes. `find_programs`
    and `analyze_programs` test all expressed genes, into `model.analyses["gene_tests"]`.

    Returns
    -------
    A row per `view`, `feature` and `factor`. `loading` is the regression slope, which unlike the model's is not shrunk.
    `standard_error` includes the uncertainty of the factors' rotation. `p_adjusted` is Benjamini-Hochberg within each
    view and factor. The p-values are NaN in a view with too few samples for the factors.
    """
    return _test_views(model, ((name, model.views[name][[]]) for name in model.cell_types), donor, seed)


@dataclass(frozen=True, kw_only=True)
class GeneTestAnalysis(Analysis):
    """`run_gene_tests`, on all expressed genes if the profiles are available."""

    TITLE = "Gene tests"
    CAPTIONS: ClassVar = {"gene_tests": "The test of each gene's loading on each factor."}
    METHODS_TEXT = (
        "Genes were tested against the factors by weighted regression with moderated variances, on scores "
        "that were fitted without them."
    )

    def run(self, context: AnalysisContext) -> Tables:
        """Test the genes."""
        model, donor = context.model, context.design.options.donor
        if context.studies is None or "background" not in model.preparation:
            return {"gene_tests": run_gene_tests(model, donor=donor, seed=context.seed)}
        expressed = iterate_expressed_views(context.studies, model.preparation)
        return {"gene_tests": _test_views(model, expressed, donor, context.seed)}


def _test_views(
    model: FactorModel, expressed: Iterable[tuple[str, pd.DataFrame]], donor: str | None, seed: int
) -> pd.DataFrame:
    """Test the fitted genes of each view in `expressed`, and those that only its table there has."""
    if model.scores.columns.empty or not model.cell_types:
        return pd.DataFrame(columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS[3:], float))
    donors = resolve_donors(model.samples, donor, study=model.settings["study"], dropped=model.dropped)
    nuisance = build_nuisance_design(model.samples, model.settings["batch"], model.settings.get("regress_out", ()))
    fixed = pd.DataFrame(np.hstack([pd.get_dummies(model.studies, dtype=float), nuisance]), model.scores.index)
    folds, scores = _cross_fit_scores(model, np.random.default_rng(seed))

    def test_view(item: tuple[str, pd.DataFrame]) -> pd.DataFrame:
        design = _ViewDesign.from_view(model, item[0], fixed, donors)
        return _test_view(model, *item, design=design, folds=folds[item[0]], scores=scores)

    fitted = (item for item in expressed if item[0] in model.views)
    return pd.concat(map_in_threads(test_view, fitted, max_pending=_PENDING_VIEWS), ignore_index=True)


def _cross_fit_scores(model: FactorModel, rng: np.random.Generator) -> tuple[dict[str, np.ndarray], list[pd.DataFrame]]:
    """Assign the fitted genes to folds. Return the scores of a refit without each fold, and then the model's own."""
    data, z = model.get_training_data(), model.scores.to_numpy()
    # A gene has one fold in all views, since its noise can be shared between them.
    genes = model.loadings.index.unique("feature").sort_values()
    assignment = pd.Series(rng.permutation(len(genes)) % _FOLD_COUNT, genes)
    folds = {name: assignment[model.views[name].columns].to_numpy() for name in model.cell_types}
    scores = []
    for fold in range(_FOLD_COUNT):
        masks = [folds.get(name, np.full(view.shape[1], -1)) != fold for name, view in model.views.items()]
        refit = fit_factors(data.select_columns(masks), z.shape[1], rng=rng, max_iter=_MAX_ITER).scores
        refit = np.column_stack([refit, np.ones(len(z))])
        scores.append(pd.DataFrame(refit @ np.linalg.lstsq(refit, z)[0], model.scores.index))
    return folds, [*scores, model.scores]


@dataclass(frozen=True)
class _ViewDesign:
    """What the regressions of all genes of a view share.

    Attributes
    ----------
    samples, donor_codes
        The view's N samples, sorted by donor, and their donors' codes. Those are None if no donor has two samples.
    row_variance, weights
        (N,): each sample's relative residual variance, and its precision for a typical gene.
    basis
        (N, any). It spans the studies and nuisance variables times the root of `weights`, and is orthonormal.
    study_rows, donor_count
        The rows of each study, and the number of donors in the model.
    """

    samples: pd.Index
    donor_codes: np.ndarray | None
    row_variance: np.ndarray
    weights: np.ndarray
    basis: np.ndarray
    study_rows: list[np.ndarray]
    donor_count: int

    @classmethod
    def from_view(cls, model: FactorModel, view: str, fixed: pd.DataFrame, donors: pd.Series | None) -> Self:
        """Order a view's samples by donor, and weight them. `fixed` has the terms that are regressed out."""
        samples, codes = model.views[view].index, None
        if donors is not None and not donors[samples].is_unique:
            samples = donors[samples].sort_values(kind="stable").index
            codes = pd.factorize(donors[samples])[0]
        row_variance, sampling = np.ones(len(samples)), np.zeros(len(samples))
        if view in model.sampling_variances and model.profile_weights is not None:
            row_variance = 1 / model.profile_weights.loc[samples, view].fillna(1).to_numpy()
            sampling = np.fmax(model.sampling_variances[view].iloc[:, ::_COLUMN_STEP].loc[samples], 0).mean(axis=1)
        weights = np.asarray(1 / (sampling + row_variance / np.median(model.noise_precision.loc[view].max(axis=1))))
        basis = compute_column_basis(np.sqrt(weights)[:, None] * fixed.loc[samples].to_numpy())
        study_rows = list(model.studies[samples].groupby(model.studies).indices.values())
        donor_count = len(model.scores) if donors is None else donors.nunique()
        return cls(samples, codes, row_variance, weights, basis, study_rows, donor_count)

    def regress_values(self, values: np.ndarray, variances: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the slopes and their unscaled variances (D, K), and the squares and number of values (D,).

        `values` and `variances` (N, D) are overwritten.
        """
        root = np.sqrt(self.weights)[:, None]
        left, right = (self.basis / root).astype(np.float32), (self.basis * root).T.astype(np.float32)
        counts = _centre_observed_values(values, variances, self.study_rows)
        values -= left @ (right @ values)
        # Each gene's own weights differ from those of the samples, so the terms are fitted again unless they are many.
        terms = left / np.abs(left).max() if len(right) <= _MAX_REFITTED_TERMS else np.ones_like(root)
        design, own = np.hstack([scores - left @ (right @ scores), terms]), slice(scores.shape[1])
        fit = regress_genes(GeneData(values, variances, self.row_variance, self.donor_codes), design)
        return fit.coefficients[:, own], fit.unscaled_variance[:, own], fit.squares, counts

    def test_slopes(
        self, slopes: np.ndarray, unscaled: np.ndarray, squares: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard errors and p-values (D, K) of what `regress_values` returned."""
        term_count = self.basis.shape[1] + slopes.shape[1]
        dof = (counts - term_count).clip(0)
        # The fit makes the factors nearly uncorrelated in these donors, which mixes any two by about 1 / sqrt(donors).
        mixing = ((slopes**2).sum(axis=1, keepdims=True) - slopes**2) / self.donor_count
        errors = np.sqrt(unscaled * ((squares + PRIOR_SAMPLES) / (dof + PRIOR_SAMPLES))[:, None] + mixing)
        errors[dof == 0] = np.nan
        # The variance is only as certain as the donors that carry the weight make it (Kish's effective sample size).
        weights = self.weights if self.donor_codes is None else np.bincount(self.donor_codes, self.weights)
        effective_counts = counts / len(self.samples) * weights.sum() ** 2 / (weights @ weights)
        effective_dof = np.maximum(effective_counts - term_count, 0) + PRIOR_SAMPLES
        return errors, 2 * special.stdtr(effective_dof[:, None], -np.abs(slopes / errors))


def _test_view(
    model: FactorModel,
    view: str,
    expressed: pd.DataFrame,
    *,
    design: _ViewDesign,
    folds: np.ndarray,
    scores: list[pd.DataFrame],
) -> pd.DataFrame:
    """Test each fold of the fitted genes against its `scores`, and the other expressed genes against the last."""
    fitted, samples = model.views[view].columns, design.samples
    others = expressed.columns[~expressed.columns.isin(fitted)]
    values, variances = _get_working_values(model, view, samples)
    parts = [(values[:, folds == fold], variances[:, folds == fold]) for fold in range(_FOLD_COUNT)]
    parts.append(_linearize_expressed_genes(model, view, expressed.reindex(samples, columns=others)))
    results = [
        design.regress_values(*part, table.loc[samples].to_numpy())
        for part, table in zip(parts, scores, strict=True)
        if part[0].size
    ]
    order = np.append(np.argsort(np.argsort(folds, kind="stable")), len(fitted) + np.arange(len(others)))
    slopes, *statistics = (np.concatenate(arrays)[order] for arrays in zip(*results, strict=True))
    errors, p_values = design.test_slopes(slopes, *statistics)

    genes, factors = fitted.append(others), model.scores.columns
    labels = {"view": view, "feature": genes.take(np.tile(np.arange(len(genes)), len(factors)))}
    labels["factor"] = factors.repeat(len(genes))
    numbers = (slopes.T, errors.T, p_values.T, adjust_p_values(p_values.T))
    return pd.DataFrame(labels | {name: array.ravel() for name, array in zip(_COLUMNS[3:], numbers, strict=True)})


def _centre_observed_values(values: np.ndarray, variances: np.ndarray, studies: list[np.ndarray]) -> np.ndarray:
    """Centre `values` (N, D) in place, and give a missing one 0 and an infinite variance.

    Returns each gene's number of values, or 0 if it is constant. `studies` has the rows of each.
    """
    if np.isnan(mean := values.mean(axis=0)).any():
        is_missing = np.isnan(values)
        for rows in studies:
            values[rows] -= np.nansum(values[rows], axis=0) / np.maximum((~is_missing[rows]).sum(axis=0), 1)
        values[is_missing], variances[is_missing] = 0, np.inf
        return np.asarray((~is_missing).sum(axis=0) * values.any(axis=0))
    values -= mean
    return np.asarray(len(values) * (values != values[0]).any(axis=0))


def _get_working_values(model: FactorModel, view: str, samples: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Return the working values and sampling variances (N, D) of the fitted genes."""
    y = model.views[view].loc[samples].to_numpy(np.float32)
    if view not in model.sampling_variances:
        return y, np.zeros_like(y)
    corrections, sampling = (part[view].loc[samples] for part in (model.depth_corrections, model.sampling_variances))
    return y + corrections.to_numpy(np.float32), sampling.to_numpy(np.float32)


def _linearize_expressed_genes(model: FactorModel, view: str, values: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the working values and sampling variances of genes that were not fitted."""
    y = values.to_numpy(np.float32)
    depths = get_profile_depths(model.preparation, view, model.studies[values.index])
    if depths is None or view not in model.sampling_variances:
        return y.copy(), np.zeros(y.shape, np.float32)
    working = WorkingValues.compute(values, depths, model.studies.astype("category"))
    return y + working.corrections.to_numpy(), np.array(working.variances)
