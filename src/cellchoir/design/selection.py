"""The choice of test for a hypothesis, among the regression models."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cellchoir.design.hypotheses import Hypothesis
from cellchoir.errors import InputError
from cellchoir.stats.cluster_robust import run_cluster_robust_test
from cellchoir.stats.cox import Survival, run_cox_test
from cellchoir.stats.linear_model import TermTest, find_independent_columns, run_linear_test
from cellchoir.stats.mixed_model import compute_cluster_means, run_mixed_test
from cellchoir.stats.normal_scores import transform_heavy_tails
from cellchoir.stats.unequal_variances import run_unequal_variance_test

UNEQUAL_VARIANCES = "unequal-variance model"
# The values of the `test` column, with their descriptions in a methods paragraph.
TEST_DESCRIPTIONS = {
    "linear model": "linear models",
    "mixed model": "linear mixed models with a random intercept per donor (Kenward and Roger 1997)",
    "cluster-robust model": "within-donor regression with cluster-robust (CR2) errors where effects varied by donor",
    UNEQUAL_VARIANCES: "Welch-type tests with sandwich (HC2) errors where smaller groups were more variable",
    "cox regression": "Cox regression with Efron's correction for ties",
    "kruskal-wallis": "Kruskal-Wallis tests",
}
CONCLUSIVE_P_VALUE = 0.001


class TestResult(NamedTuple):
    """The name (k,) and results of each response's test. `y` (n, k) is `observed`, or else its normal scores."""

    names: np.ndarray
    fit: TermTest
    observed: np.ndarray
    y: np.ndarray
    is_transformed: np.ndarray


def run_test(values: pd.DataFrame, hypothesis: Hypothesis) -> TestResult:
    """Test each column of samples x responses; raise `InputError` if the donors leave the term no error estimate."""
    y = values.to_numpy(dtype=float)[values.index.get_indexer(hypothesis.samples)]
    matrix, q = hypothesis.matrix, hypothesis.tested_count
    clusters = None if hypothesis.donors is None else pd.factorize(hypothesis.donors)[0]
    if hypothesis.survival is not None:
        return _run_survival_test(y, matrix, clusters, hypothesis.survival)
    transformed, is_transformed, has_heavy_tails = transform_heavy_tails(y, matrix, q, clusters)
    names, fit = _run_regression(np.hstack([y, transformed[:, is_transformed]]), hypothesis, clusters)
    # A large effect in a small group looks like outliers under the null model. Where the normal scores leave no doubt
    # and the full model fits, the original scale gives the unbiased estimate.
    indices = np.where(is_transformed, y.shape[1] + np.cumsum(is_transformed) - 1, np.arange(y.shape[1]))
    is_transformed &= has_heavy_tails | (fit.p_value[indices] > CONCLUSIVE_P_VALUE)
    indices = np.where(is_transformed, indices, np.arange(y.shape[1]))
    tested = np.where(is_transformed, transformed, y)
    return TestResult(names[indices], fit.select_responses(indices), y, tested, is_transformed)


def _run_regression(y: np.ndarray, hypothesis: Hypothesis, clusters: np.ndarray | None) -> tuple[np.ndarray, TermTest]:
    matrix, q = hypothesis.matrix, hypothesis.tested_count
    contrasts = np.reshape([contrast.weights for contrast in hypothesis.contrasts], (-1, q))
    names = np.full(y.shape[1], "linear model" if clusters is None else "mixed model", dtype=object)
    if clusters is None:
        fit = run_linear_test(y, matrix, q, contrasts)
    elif (mixed := run_mixed_test(y, matrix, q, clusters, contrasts)) is not None:
        fit = mixed
    else:
        raise InputError(
            f"Covariate {hypothesis.name!r} cannot be separated from the {clusters.max() + 1} donors: no degree of "
            "freedom remains for its error. Leave it out, adjust for less, or set donor to 'none'."
        )
    if clusters is not None and (robust := run_cluster_robust_test(y, matrix, q, clusters, contrasts)):
        names[robust[0]], fit = "cluster-robust model", fit.replace_responses(*robust)
    has_only_groups = all(variable.kind == "groups" for variable in hypothesis.term.variables)
    if has_only_groups and (robust := run_unequal_variance_test(y, matrix, q, clusters, contrasts)):
        names[robust[0]], fit = UNEQUAL_VARIANCES, fit.replace_responses(*robust)
    return names, fit


def _run_survival_test(
    y: np.ndarray, matrix: np.ndarray, clusters: np.ndarray | None, survival: Survival
) -> TestResult:
    if clusters is not None:
        y, matrix = compute_cluster_means(y, clusters), compute_cluster_means(matrix, clusters)
    strata = survival.strata[:, None] == np.unique(survival.strata)
    adjusters = matrix[:, :-1][:, find_independent_columns(np.hstack([strata, matrix[:, :-1]]))[strata.shape[1] :]]
    if survival.event.sum() <= adjusters.shape[1] + 1:
        raise InputError(
            f"Cox regression has {survival.event.sum()} events for {adjusters.shape[1] + 1} coefficients. "
            "Adjust for less."
        )
    tested, is_transformed, _ = transform_heavy_tails(y, np.column_stack([strata, adjusters, matrix[:, -1]]), 1, None)
    names = np.full(y.shape[1], "cox regression", dtype=object)
    fit = run_cox_test(tested, adjusters, survival)
    # The Wald test is liberal with few events, and more so beside heavy tails, where a t distribution corrects it.
    df = np.where(is_transformed, survival.event.sum() - adjusters.shape[1] - 1, fit.df)
    return TestResult(names, fit._replace(df=df, contrast_df=df[None]), y, tested, is_transformed)
