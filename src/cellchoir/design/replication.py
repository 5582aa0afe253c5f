"""Whether an association in pooled studies holds in the studies themselves."""

from contextlib import suppress

import numpy as np
import pandas as pd
from scipy import special

from cellchoir.design.hypotheses import Hypothesis
from cellchoir.design.selection import run_test
from cellchoir.design.specification import Design
from cellchoir.errors import InputError
from cellchoir.stats.linear_model import TermTest
from cellchoir.stats.multiple_testing import SIGNIFICANCE_LEVEL


def find_unreplicated_studies(
    values: pd.DataFrame, hypothesis: Hypothesis, fit: TermTest, design: Design
) -> np.ndarray:
    """Name, for each response (k,), the studies that keep its association from holding; "" if it holds.

    A response's strongest contrast holds if it stays significant, in the same direction, with any one study left out,
    and if no study both fails to show it and excludes the pooled estimate from its 95% interval.
    """
    names, is_candidate = np.full(values.shape[1], "", dtype=object), fit.p_value < SIGNIFICANCE_LEVEL
    if design.study in (None, *hypothesis.term.columns) or not is_candidate.any() or not hypothesis.contrasts:
        return names
    codes, studies = pd.factorize(design.samples[design.study].iloc[hypothesis.rows])
    values, fit = values.loc[:, is_candidate], fit.select_responses(is_candidate)
    strongest = np.abs(fit.estimates / fit.standard_errors).argmax(axis=0), np.arange(values.shape[1])
    pooled = fit.estimates[strongest]

    def compare_subset(is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether these samples support the pooled estimate, and whether they exclude it."""
        estimates, margins = np.full((2, *fit.estimates.shape), np.nan)
        with suppress(InputError):
            subset = design.build_hypothesis(hypothesis.term, hypothesis.samples[is_used])
            own, (source, target) = run_test(values, subset).fit, subset.match_contrasts(hypothesis)
            quantiles = special.stdtrit(own.contrast_df, 1 - SIGNIFICANCE_LEVEL / 2)
            estimates[target], margins[target] = own.estimates[source], (quantiles * own.standard_errors)[source]
        aligned, margin = estimates[strongest] * np.sign(pooled), margins[strongest]
        return aligned > margin, aligned + margin < np.abs(pooled)

    is_supported, is_excluded = np.stack([compare_subset(codes == code) for code in range(len(studies))], axis=1)
    is_robust = np.all([compare_subset(codes != code)[0] for code in range(len(studies))], axis=0)
    is_unreplicated = ~is_supported & (is_excluded | ~is_robust)
    names[is_candidate] = [", ".join(map(str, studies[mask])) for mask in is_unreplicated.T]
    return names
