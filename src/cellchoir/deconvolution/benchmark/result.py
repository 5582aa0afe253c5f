"""The result of `benchmark`."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from cellchoir.errors import format_name_list
from cellchoir.results.base import TableResult

BASELINE = "trivial"
OK, FAILED, NOT_RUN = "ok", "failed", "not run"
_POOR_CORRELATION, _FEW_SAMPLES, _SAME_TRUTH = 0.5, 5, 1e-3


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Benchmark(TableResult):
    """How close each method came to known cell fractions.

    Attributes
    ----------
    metrics
        By method, best first, with the baseline "trivial": `rmse` and `correlation` over all samples and types;
        `type_correlation`, the mean over types of the correlation across samples; `median_rmse` and
        `median_correlation`, of the samples' own; the `coverage` of the 90% intervals; `seconds`; the `n_samples`
        that were scored and the `n_failed`; the `status` ("ok", "failed" if any sample failed, or "not run") and its
        `reason`. A method that failed ranks below all that did not.
    by_type
        By `method` and `cell_type`: `rmse`, `bias`, `correlation` across samples and `coverage`.
    estimates
        By `method`, `sample` and `cell_type`: the `estimate` and the `truth`, as shares of the scored types.
    notes
        How the test was set up.
    """

    KIND: ClassVar[str] = "benchmark"

    metrics: pd.DataFrame
    by_type: pd.DataFrame
    estimates: pd.DataFrame
    notes: list[str]

    @property
    def best(self) -> str | None:
        """The method with the lowest RMSE among those that never failed."""
        complete = self.metrics.index[(self.metrics["status"] == OK) & (self.metrics.index != BASELINE)]
        return str(complete[0]) if len(complete) else None

    def findings(self) -> list[str]:
        """Summarize the best method, its comparison with the baseline, and the failures."""
        lines = (
            ["No method returned an estimate for every sample."]
            if self.best is None
            else self._describe_ranking(self.best)
        )
        for row in self.metrics[self.metrics["status"] != OK].itertuples():
            failure = f"failed on {row.n_failed} of {row.n_failed + row.n_samples} samples"
            lines.append(f"{row.Index} {failure if row.status == FAILED else 'was not run'}: {row.reason}")
        unscored = self.dropped.loc[self.dropped["kind"].isin(["cell type", "sample"])].groupby("kind")["name"]
        lines += [
            f"{kind.capitalize()}s that were not scored: {format_name_list(names.unique())}."
            for kind, names in unscored
        ]
        return lines + self.notes

    def _describe_ranking(self, best: str) -> list[str]:
        errors, n = self.metrics.loc[self.metrics["status"] == OK, "rmse"], self.metrics.loc[best, "n_samples"]
        others = ", ".join(
            f"{name} {rmse:.3f}" for name, rmse in errors.drop([best, BASELINE], errors="ignore").items()
        )
        lines = [f"Lowest RMSE on {n:,} sample{'s' * int(n > 1)}: {best}, {errors[best]:.3f}."]
        lines[0] += f" Then {others}." * bool(others)
        if BASELINE in errors:
            outcome = f"{best} beats" if errors[best] < errors[BASELINE] else "No method beats"
            lines.append(f"{outcome} the trivial baseline ({errors[BASELINE]:.3f}), the mean truth of other samples.")
        if n > 1 and self.estimates.groupby("cell_type")["truth"].std().max() < _SAME_TRUTH:
            return [*lines, "All samples have one composition, so the test cannot show which method follows changes."]
        if n < _FEW_SAMPLES:
            return [*lines, "So few samples cannot rank methods reliably."]
        type_correlations = self.metrics.loc[errors.index, "type_correlation"].dropna()
        if len(type_correlations):
            lines.append(
                f"{type_correlations.idxmax()} best follows the differences between samples (mean r by type "
                f"{type_correlations.max():.2f})."
            )
        subset = self.by_type[self.by_type["method"] == best]
        if len(poor := subset.loc[subset["correlation"] < _POOR_CORRELATION, "cell_type"]):
            lines.append(
                f"{best} follows these types poorly (r under {_POOR_CORRELATION}): {format_name_list(poor, 8)}."
            )
        return lines
