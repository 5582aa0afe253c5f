"""Rank tests of independent groups. With skewed or heavy-tailed scores they have more power than a linear model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from cellchoir.design.hypotheses import Hypothesis
from cellchoir.design.specification import Design
from cellchoir.design.terms import format_contrast
from cellchoir.stats.ranks import compute_average_ranks, estimate_rank_shift, run_kruskal_wallis

# Groups that cannot reach this p-value, such as 7 against 7, lose more to the discreteness of ranks than they gain.
_MAX_ATTAINABLE_P_VALUE = 0.001


def select_rank_groups(hypothesis: Hypothesis, design: Design) -> pd.Series | None:
    """Return each sample's level if the hypothesis gets a rank test: independent groups, no formula, no adjustment."""
    groups = hypothesis.groups
    if groups is None or hypothesis.donors is not None or hypothesis.adjusted_for or design.options.formula:
        return None
    separated_p_value = run_kruskal_wallis(np.arange(len(groups))[:, None], np.sort(groups.array.codes))[1]
    return groups if separated_p_value[0] < _MAX_ATTAINABLE_P_VALUE else None


def run_rank_test(values: pd.DataFrame, groups: pd.Series) -> dict[str, Any]:
    """Return the Kruskal-Wallis test of each column of samples x responses, as columns of the associations."""
    y, codes = values.loc[groups.index].to_numpy(dtype=float), groups.array.codes
    statistic, p_value = run_kruskal_wallis(y, codes)
    mean_ranks = pd.DataFrame(compute_average_ranks(y), groups.array).groupby(level=0).mean()
    return {
        "test": "kruskal-wallis",
        "n": len(y),
        "statistic": statistic,
        "effect": statistic / (len(y) - 1),
        "p_value": p_value,
        "high_in": mean_ranks.idxmax().to_numpy(),
        "low_in": mean_ranks.idxmin().to_numpy(),
        "normal_scores": False,
    }


def list_rank_coefficients(values: pd.DataFrame, groups: pd.Series, hypothesis: Hypothesis) -> Iterator[dict[str, Any]]:
    """Yield the rows of each contrast, from the samples of its two levels."""
    y = values.loc[groups.index].to_numpy(dtype=float)
    for level, baseline, _ in hypothesis.contrasts:
        is_compared = groups.isin([level, baseline]).to_numpy()
        shift = estimate_rank_shift(y[is_compared], (groups == level).to_numpy()[is_compared])
        labels = {"factor": values.columns, "term": format_contrast(hypothesis.name, level, baseline)}
        yield labels | {"covariate": hypothesis.name, "level": level, "baseline": baseline} | shift._asdict()
