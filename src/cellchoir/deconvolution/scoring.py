"""Score estimated fractions against known ones."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from cellchoir.deconvolution.result import Deconvolution
from cellchoir.errors import InputError, format_name_list
from cellchoir.io.tables.fractions import read_known_fractions
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource, read_sample_table
from cellchoir.results.base import TableResult
from cellchoir.stats.correlation import compute_correlation


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FractionScore(TableResult):
    """The accuracy of estimated fractions.

    Attributes
    ----------
    rmse, correlation
        Over all samples and types.
    trivial_rmse
        That of predicting each sample by the mean truth of the others; missing for one sample.
    coverage
        The share of true fractions inside their intervals; missing without intervals. Summed types do not count.
    by_type
        Each type's `rmse`, `bias`, `correlation` across samples (missing if its truth is constant) and `coverage`.
    estimate, truth
        What was compared: the shared samples x the shared types, each row scaled to sum to 1.
    dropped
        The samples and types that only one side has.
    """

    KIND: ClassVar[str] = "score"

    rmse: float
    correlation: float
    trivial_rmse: float
    coverage: float
    by_type: pd.DataFrame
    estimate: pd.DataFrame
    truth: pd.DataFrame
    dropped: list[str]

    def findings(self) -> list[str]:
        """Summarize the RMSE, the correlation and the coverage."""
        line = f"RMSE {self.rmse:.3f} (trivial baseline {self.trivial_rmse:.3f}), correlation {self.correlation:.2f}."
        return [line] + [f"The intervals cover {self.coverage:.0%} of the truth."] * (not np.isnan(self.coverage))

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes."""
        return super().tables() | {"dropped": pd.DataFrame({"name": self.dropped, "code": "unmatched"})}


def score_fractions(
    estimate: Deconvolution | TableSource,
    truth: TableSource,
    *,
    label_map: MappingSource | None = None,
    intervals: pd.DataFrame | None = None,
) -> FractionScore:
    """Compare fractions with the truth, on the samples and types that both have.

    Parameters
    ----------
    estimate, truth
        Samples x cell types, as fractions or percentages. A result of `deconvolve` has its intervals scored too.
        Its RNA fractions are scored if it has no cell fractions.
    label_map
        From the estimate's labels to the truth's. Types that map to one label are summed.
    intervals
        For an estimate that is a table: `sample`, `cell_type`, `lower` and `upper`.

    Examples
    --------
    >>> truth = pd.DataFrame({"B": [30, 50], "T": [70, 50]}, index=["a", "b"])
    >>> round(score_fractions(pd.DataFrame({"B": [0.2, 0.6], "T": [0.8, 0.4]}, index=["a", "b"]), truth).rmse, 3)
    0.1
    """
    estimated = estimate.fractions if isinstance(estimate, Deconvolution) else read_sample_table(estimate)
    maps = read_name_maps(label_map=label_map)
    matched = read_known_fractions(
        truth, estimated.columns, estimated.index, maps=maps, role="the truth", broadcast=False
    )
    known, types = matched.normalize_rows(), matched.classes

    def sum_by_class(table: pd.DataFrame) -> pd.DataFrame:
        return table.loc[known.index, list(types)].T.groupby(types).sum().T[known.columns]

    totals = sum_by_class(estimated).sum(axis="columns")
    if len(invalid := totals.index[~(totals > 0)]):
        raise InputError(f"The estimated fractions of {format_name_list(invalid)} are missing, negative or all zero.")
    summed = sum_by_class(estimated).div(totals, axis="index")

    covered = pd.DataFrame(np.nan, known.index, known.columns)
    intervals = estimate.intervals if isinstance(estimate, Deconvolution) else intervals
    if intervals is not None and len(intervals):
        limits = intervals.pivot(index="sample", columns="cell_type")
        lower, upper = (sum_by_class(limits[end]).div(totals, axis="index") for end in ("lower", "upper"))
        single = pd.Series(types).drop_duplicates(keep=False).tolist()
        covered[single] = ((lower <= known) & (known <= upper))[single].astype(float)
    errors, x, t = summed - known, summed.to_numpy(), known.to_numpy()
    others = (t.sum(axis=0) - t) / (len(t) - 1) if len(t) > 1 else np.nan
    by_type = {
        "rmse": np.sqrt((errors**2).mean()),
        "bias": errors.mean(),
        "correlation": np.where(np.ptp(t, axis=0) > 1e-9, compute_correlation(x.T, t.T), np.nan),
        "coverage": covered.mean(),
    }
    unmatched_samples = [record.name for record in matched.dropped if record.kind == "sample"]
    return FractionScore(
        rmse=float(np.sqrt(np.mean((x - t) ** 2))),
        correlation=float(compute_correlation(x.ravel(), t.ravel())),
        trivial_rmse=float(np.sqrt(np.mean((others - t) ** 2))),
        coverage=float(covered.mean().mean()),
        by_type=pd.DataFrame(by_type).rename_axis("cell_type"),
        estimate=summed,
        truth=known,
        dropped=[*unmatched_samples, *estimated.columns.drop(types), *matched.unmatched],
    )
