"""The factors beside cell-type composition and principal components, as predictors of each covariate."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from cellchoir.design.baselines import compute_baselines
from cellchoir.design.composition import compute_centred_log_ratios
from cellchoir.factor_model.model import FactorModel
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables
from cellchoir.programs.association import select_cell_counts
from cellchoir.stats.threads import map_in_threads

_METRIC_NAMES = {"auroc": "AUROC", "r_squared": "R squared", "concordance": "concordance"}
_MAX_DESCRIBED_COVARIATES = 3
_CHUNK_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class BaselineAnalysis(Analysis):
    """Cross-validated prediction of each covariate from three representations of the samples."""

    TITLE = "Baselines"
    CAPTIONS: ClassVar = {
        "baselines": "How well the factors, the cell-type composition and as many principal components predict each "
        "covariate in held-out donors, with 95% confidence intervals."
    }
    METHODS_TEXT = (
        "Covariates were predicted from the factors, the composition and principal components by ridge regression, in "
        "five repeats of five-fold cross-validation over donors."
    )

    def run(self, context: AnalysisContext) -> Tables:
        """Compare the representations, if there is a covariate."""
        model = context.model
        if not context.design.covariates:
            return {}
        representations = {"factors": model.scores}
        if "cell_counts" in model.preparation:
            representations["composition"] = compute_centred_log_ratios(select_cell_counts(model)[0])
        representations["pca"] = _compute_principal_components(model, max(model.scores.shape[1], 1))
        return {"baselines": compute_baselines(representations, context.design, seed=context.seed)}

    @classmethod
    def summarize(cls, model: FactorModel) -> Iterator[str]:
        """Give the values of the first covariates, with their intervals."""
        parts = []
        for (covariate, metric), rows in model.analyses["baselines"].groupby(["covariate", "metric"], sort=False):
            values = [
                f"{row.representation.replace('pca', 'PCA')} {row.value:.2f} ({row.lower:.2f} to {row.upper:.2f})"
                for row in rows.itertuples()
            ]
            parts.append(f"{covariate} ({_METRIC_NAMES[metric]}): {', '.join(values)}")
        if parts:
            yield f"Prediction in held-out donors of {'; of '.join(parts[:_MAX_DESCRIBED_COVARIATES])}."


def _compute_principal_components(model: FactorModel, component_count: int) -> pd.DataFrame:
    """Return the leading components of the concatenated views, centred by study, with missing values at the mean."""
    samples = model.scores.index
    studies = pd.factorize(model.studies[samples])[0]

    def sum_grams(views: list[pd.DataFrame]) -> np.ndarray:
        gram = np.zeros((len(samples), len(samples)), dtype=np.float32)
        for view in views:
            values, rows = view.to_numpy(dtype=np.float32, copy=True), samples.get_indexer(view.index)
            is_known = ~np.isnan(values)
            values[~is_known] = 0
            members = (studies[rows] == np.arange(studies.max() + 1)[:, None]).astype(np.float32)
            values -= (members @ values / np.maximum(members @ is_known, 1))[studies[rows]]
            values *= is_known
            gram[np.ix_(rows, rows)] += values @ values.T
        return gram

    views = list(model.views.values())
    grams = map_in_threads(sum_grams, [views[start::_CHUNK_COUNT] for start in range(_CHUNK_COUNT)])
    return pd.DataFrame(np.linalg.eigh(np.sum(grams, axis=0)).eigenvectors[:, -component_count:], samples)
