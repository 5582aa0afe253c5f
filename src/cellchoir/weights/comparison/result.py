"""The result of `compare_weights`."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from cellchoir.design.significance import select_significant
from cellchoir.errors import format_name_list
from cellchoir.results.base import TableResult
from cellchoir.stats.multiple_testing import MAX_FDR
from cellchoir.weights.comparison.groups import DEFAULT_ORGAN

CONTENT, TOTAL_RNA = "content", "cells x content"
_MAX_LISTED_RATIOS = 3


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class WeightComparison(TableResult):
    """How the ratios of cell types' weights differ between groups.

    Attributes
    ----------
    ratios
        By `organ`, `folder`, `sample` and `group`: the `ratio` and `log2_ratio` of the `numerator` type's weight to
        the `denominator`'s. With pairs of cells as the replicates, the samples are 100 draws from each group's ratios.
    tests
        By `organ`, pair of types, `group` and `baseline`: the `n` replicates in both, the log2 change in the ratio
        (`effect`) with its 90% interval (`lower`, `upper`), `p_value`, and `p_adjusted` over the whole table. The
        `quantity` is "content", or "cells x content" where one row of known fractions stands for both groups.
    classifier
        By `organ`, and for "all organs" together: `accuracy`, `macro_precision`, `macro_recall` and `macro_f1` on `n`
        held-out replicates. `chance` is the accuracy of always naming the largest group.
    importances
        By `model` (a row of `classifier`), `organ` and pair of types: the `gain`, and its `share` of the model's.
    predictions
        By `organ` and `sample`: its `group`, and the one `predicted` while it was held out.
    """

    KIND: ClassVar[str] = "comparison"

    tests: pd.DataFrame
    ratios: pd.DataFrame
    classifier: pd.DataFrame
    importances: pd.DataFrame
    predictions: pd.DataFrame

    def findings(self) -> list[str]:
        """Summarize the significant ratios and the classifier's accuracy."""
        tested = self.tests.dropna(subset="p_value")
        changed = select_significant(tested)
        is_total = tested.get("quantity", pd.Series(CONTENT, tested.index)) == TOTAL_RNA
        subject = f"total RNA ({TOTAL_RNA})" if is_total.all() else "weights"
        lines = [
            f"Compared ratios of {subject} between {format_name_list(self.settings['groups'], 10)}: {len(changed)} of "
            f"{len(tested)} tests find{'s' * (len(changed) == 1)} a change (adjusted p < {MAX_FDR})."
        ]
        if is_total.any():
            lines[0] += (
                f" In {is_total.sum()} tests both groups have the same row of known fractions, so a change is one of "
                "content only if their compositions are equal."
            )
        if "donor" in self.ratios:
            lines.append("Each donor's samples within a group were averaged, so donors are the replicates.")
        if self.settings["replicates"] == "cell-pairs":
            lines.append(
                "Pairs of cells were the replicates, as in the paper. They are not independent, so these p-values and "
                "scores also show changes between two draws of one tissue, and are no evidence of one."
            )
        pooled = self.ratios[self.ratios["organ"] == DEFAULT_ORGAN]
        if pooled.groupby("group")["folder"].nunique().max() > 1:
            lines.append(
                f"The folders {format_name_list(pooled['folder'].unique())} were taken as one tissue. "
                "If they are several, add a column 'organ' to the groups."
            )
        for row in changed.head(_MAX_LISTED_RATIOS).itertuples():
            organ_label = f" in {row.organ!r}" * (self.tests["organ"].nunique() > 1)
            lines.append(
                f"The {'total RNA ' * bool(is_total[row.Index])}ratio of {row.numerator!r} to {row.denominator!r}"
                f"{organ_label} is {2**row.effect:.3g} times as "
                f"high in {row.group!r} as in {row.baseline!r} (adjusted p = {row.p_adjusted:.2g})."
            )
        if n_untested := len(self.tests) - len(tested):
            lines.append(f"Not tested, as a group has under two samples with both types: {n_untested} more.")
        if len(scores := self.classifier):
            accuracies = (f"{row.organ} {row.accuracy:.0%} (chance {row.chance:.0%})" for row in scores.itertuples())
            lines.append(f"Accuracy in predicting held-out groups: {', '.join(accuracies)}.")
        for reason, names in self.dropped[self.dropped["kind"] == "classifier"].groupby("reason")["name"]:
            lines.append(f"No classifier for {format_name_list(names)}. {reason}")
        for kind in ("sample", "cell type", "organ"):
            if len(names := self.dropped.loc[self.dropped["kind"] == kind, "name"]):
                lines.append(f"{kind.capitalize()}s that were left out: {format_name_list(names.unique())}.")
        return lines
