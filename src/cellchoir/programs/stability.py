"""Split-half reproducibility of the factors and their top genes."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import numpy as np
import pandas as pd

from cellchoir.design.donors import resolve_donors
from cellchoir.errors import InputError
from cellchoir.factor_model.model import FactorModel
from cellchoir.factor_model.split_half import MIN_AGREEMENT, MIN_DONORS, MIN_SPLIT_FRACTION, iterate_half_fits
from cellchoir.options import document_parameters
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables, prefix_tables
from cellchoir.progress import track_step
from cellchoir.results.base import TableResult
from cellchoir.stats.correlation import compute_correlation

_N_TOP_GENES = 20
_TOP_SHARE = 0.1


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Stability(TableResult):
    """What refits reproduced.

    Attributes
    ----------
    factors
        A row per factor. `reproducibility` is the median correlation of its loadings with the matched factor of a
        refit, with `lower` and `upper` (5% and 95%). Each refit shares half its samples with the model, which inflates
        that figure. `agreement` does not: it is the median correlation between two halves, and near 0 for noise.
        `found` is the share of splits with an agreement above 0.2, and `stable` says whether that is 75% or more.
    genes
        A row for each of a factor's 20 top genes in each cell type: the share of refits in which its loading has the
        `same_sign`, and in which it is also `in_top` tenth of the view's genes.
    """

    KIND: ClassVar[str] = "stability"

    factors: pd.DataFrame
    genes: pd.DataFrame


@document_parameters
def assess_stability(model: FactorModel, *, n_refits: int = 50, donor: str | None = None, seed: int = 0) -> Stability:
    """Split the donors at random into halves, fit each from scratch, and compare.

    The bootstrap does not apply: a repeated sample is itself a strong factor.

    Parameters
    ----------
    model
        A fitted model.
    n_refits
        How many fits to run; each split gives two.

    Raises
    ------
    InputError
        If there are too few donors to fit a half.
    """
    donor_codes = _get_donor_codes(model, donor, n_refits)
    rng, data = np.random.default_rng(seed), model.get_training_data()
    # In units of each feature's noise, or the noisiest genes would decide every correlation.
    weights = np.sqrt(model.noise_precision.mean(axis="columns").to_numpy())
    original = model.loadings.to_numpy().T * weights
    top, bounds = _select_top_genes(model), np.cumsum([0, *(array.shape[1] for array in data.values)])
    with_model, between, same_sign, in_top = [], [], np.zeros(top.shape[1]), np.zeros(top.shape[1])
    n_splits = -(-n_refits // 2)
    with track_step("Refitting on halves of the donors", total=2 * n_splits) as advance:
        splits = iterate_half_fits(data, original, weights, donor_codes, rng=rng, sparse=model.has_sparse_loadings)
        for halves in islice(splits, n_splits):
            for matched in halves:
                with_model.append(compute_correlation(original, matched))
                agrees = matched[*top] * original[*top] > 0
                same_sign += agrees
                in_top += agrees & _mark_largest_loadings(np.abs(matched) / np.maximum(weights, 1e-12), bounds)[*top]
            between.append(compute_correlation(*halves))
            advance(2)

    lower, median, upper = np.quantile(with_model, [0.05, 0.5, 0.95], axis=0)
    factors = pd.DataFrame({"factor": model.scores.columns, "reproducibility": median, "lower": lower, "upper": upper})
    factors["agreement"], factors["found"] = (
        np.median(between, axis=0),
        np.mean(np.array(between) > MIN_AGREEMENT, axis=0),
    )
    factors["stable"], factors["n_refits"] = factors["found"] >= MIN_SPLIT_FRACTION, 2 * n_splits
    genes = model.loadings.index[top[1]].to_frame(index=False, name=["view", "gene"])
    genes.insert(0, "factor", model.scores.columns[top[0]])
    genes["loading"] = model.loadings.to_numpy().T[*top]
    genes["same_sign"], genes["in_top"] = same_sign / (2 * n_splits), in_top / (2 * n_splits)
    return Stability(factors=factors, genes=genes)


@dataclass(frozen=True, kw_only=True)
class StabilityAnalysis(Analysis):
    """`assess_stability`, with `stability` refits."""

    TITLE = "Stability"
    CAPTIONS: ClassVar[Mapping[str, str]] = {
        "stability_factors": "Reproducibility of the factors in disjoint halves of the donors.",
        "stability_genes": "The share of refits in which each top gene keeps its sign, and stays in the top tenth.",
    }
    METHODS_TEXT = "Stability was assessed by refitting on random halves of the donors."
    SETTINGS = ("stability",)

    stability: int = 0

    def is_requested(self) -> bool:
        """Return whether any refit was requested."""
        return bool(self.stability)

    def run(self, context: AnalysisContext) -> Tables:
        """Refit on halves of the donors, if the model has a factor."""
        if context.model.scores.columns.empty:
            return {}
        donor = context.design.options.donor
        result = assess_stability(context.model, n_refits=self.stability, donor=donor, seed=context.seed)
        return prefix_tables(result, "stability")

    @classmethod
    def describe_factor(cls, model: FactorModel, factor: str) -> str:
        """Report that a factor is stable."""
        return "" if factor in cls.flag_factors(model) else "It is reproduced in disjoint halves of the donors."

    @classmethod
    def flag_factors(cls, model: FactorModel) -> dict[str, list[str]]:
        """Flag the unstable factors."""
        table = model.analyses["stability_factors"]
        return {name: ["is not reproduced in halves of the donors"] for name in table.loc[~table["stable"], "factor"]}


def _get_donor_codes(model: FactorModel, donor: str | None, n_refits: int) -> np.ndarray:
    """Return each sample's donor code."""
    if n_refits < 1:
        raise InputError(f"The number of refits is {n_refits}. Give 2 or more, such as 50.")
    donors = resolve_donors(model.samples, donor, study=model.settings["study"], dropped=model.dropped)
    donor_codes = np.arange(len(model.samples)) if donors is None else pd.factorize(donors)[0]
    if donor_codes.max() + 1 < MIN_DONORS:
        raise InputError(
            f"Stability needs at least {MIN_DONORS} donors; there are {donor_codes.max() + 1}. "
            "Leave out stability (--stability)."
        )
    return donor_codes


def _select_top_genes(model: FactorModel) -> np.ndarray:
    """Return the factor and the row of each top gene, as (2, n)."""
    lower_bounds = (model.loadings.abs() - 2 * model.loading_sd).to_numpy()
    pairs = []
    for factor in range(lower_bounds.shape[1]):
        for view in model.cell_types:
            rows = np.flatnonzero(model.loadings.index.isin([view], level="view") & (lower_bounds[:, factor] > 0))
            pairs += [(factor, row) for row in rows[np.argsort(-lower_bounds[rows, factor])[:_N_TOP_GENES]]]
    return np.array(pairs, dtype=int).reshape(-1, 2).T


def _mark_largest_loadings(sizes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Mark, in (factors, features), the largest tenth of each view, and at least twice as many as are reported."""
    marked = []
    for view in np.split(sizes, bounds[1:-1], axis=1):
        n_top = min(max(round(_TOP_SHARE * view.shape[1]), 2 * _N_TOP_GENES), view.shape[1])
        marked.append(view >= np.partition(view, -n_top, axis=1)[:, [-n_top]])
    return np.hstack(marked)
