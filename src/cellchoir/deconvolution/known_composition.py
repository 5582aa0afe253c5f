"""Outside information on composition: measured fractions, the atlas's own cell counts, and an expected mean."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cellchoir.deconvolution.method import Problem
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.samples import match_samples
from cellchoir.io.tables.fractions import FractionsSource, KnownFractions, read_known_fractions

REMAINDER = "(other cell types)"
_MAX_TOTAL, _COMPLETE_TOTAL = 1.1, 0.95
_MAX_ODDS_RATIO = 20.0  # No difference in RNA content between types explains more.


class KnownComposition(NamedTuple):
    """Shares of classes of cell types. `REMAINDER` holds the types that the table does not list, if it implies them."""

    shares: pd.DataFrame  # Samples x classes. Rows sum to 1.
    membership: pd.DataFrame  # Classes x cell types: 0 or 1.
    dropped: list[Exclusion]

    def drop_implausible_remainder(self, estimates: pd.DataFrame) -> KnownComposition:
        """Keep only the ratios of the listed classes if they are plainly shares of a gate, such as of leukocytes."""
        if REMAINDER not in self.shares or len(self.membership) < 3:
            return self
        estimated, given = (estimates @ self.membership.loc[REMAINDER]).mean(), self.shares[REMAINDER].mean()
        if estimated * (1 - given) < _MAX_ODDS_RATIO * given * (1 - estimated):
            return self
        shares, reason = (
            self.shares.drop(columns=REMAINDER),
            "the known fractions are not shares of all cells; only ratios were used",
        )
        dropped = [*self.dropped, Exclusion("column", REMAINDER, "", reason, "calibration")]
        return KnownComposition(_normalize_rows(shares), self.membership.drop(REMAINDER), dropped)


@dataclass(frozen=True, kw_only=True, eq=False)
class CalibrationOptions:
    """The public keywords that give outside information on composition."""

    known_fractions: FractionsSource | None = None
    sample: str | None = None
    expected_fractions: FractionsSource | None = None

    @property
    def given_names(self) -> list[str]:
        """The keywords that were set."""
        return [name for name, value in vars(self).items() if value is not None]

    def to_settings(self) -> dict[str, Any]:
        """Return the entries of a result's `settings`."""
        return {name: value is not None for name, value in vars(self).items()} | {"sample": self.sample}

    def read_compositions(self, problem: Problem, baseline: pd.Index) -> dict[str, KnownComposition]:
        """Return the keywords `known` and `expected` of `choir`, where given. The mean is that of `baseline`."""
        given = {"known": self._read_known(problem), "expected": self._read_expected(problem, baseline)}
        return {name: value for name, value in given.items() if value is not None}

    def _read_known(self, problem: Problem) -> KnownComposition | None:
        """Combine the table with the atlas's cell counts. The table has priority for a sample that is in both."""
        cell_types, samples = problem.reference.cell_types, problem.bulk.values.index
        paired = None if self.sample is None else _count_paired_cells(problem, self.sample)
        if self.known_fractions is None:
            identity = pd.DataFrame(np.eye(len(cell_types)), cell_types, cell_types)
            return None if paired is None else KnownComposition(_normalize_rows(paired), identity, [])
        table = read_known_fractions(self.known_fractions, cell_types, samples, maps=problem.maps, broadcast=False)
        known = _convert_to_shares(table, cell_types)
        if paired is None:
            return known
        further = (paired @ known.membership.T).drop(known.shares.index, errors="ignore")
        return known._replace(shares=pd.concat([known.shares, _normalize_rows(further[further.any(axis="columns")])]))

    def _read_expected(self, problem: Problem, baseline: pd.Index) -> KnownComposition | None:
        if self.expected_fractions is None:
            return None
        cell_types, row, role = problem.reference.cell_types, pd.Index(["the mean"]), "the expected fractions"
        try:
            table = read_known_fractions(self.expected_fractions, cell_types, row, maps=problem.maps, role=role)
        except InputError as error:
            raise InputError(f"expected_fractions takes one row, with a column per cell type. {error}") from error
        expected = _convert_to_shares(table, cell_types)
        return expected._replace(shares=expected.shares.iloc[[0] * len(baseline)].set_axis(baseline))


def _count_paired_cells(problem: Problem, sample: str) -> pd.DataFrame:
    """Count the atlas's cells of each type in those of its samples that are named like the bulk's."""
    cells, samples = problem.cells, problem.bulk.values.index
    labels = [cells.get_labels(sample, option="sample"), cells.get_labels(problem.cell_type, option="cell_type")]
    counts = (
        pd.Series(cells.count_cells_per_row())
        .groupby(labels)
        .sum()
        .unstack(fill_value=0)
        .rename(index=str, columns=str)
    )
    counts = counts.reindex(columns=problem.reference.cell_types, fill_value=0).loc[lambda table: table.any(axis=1)]
    if not (matches := match_samples(samples, counts.index)):
        raise InputError(
            f"No sample of the atlas's column {sample!r} ({format_name_list(counts.index)}) is named like a bulk "
            f"sample ({format_name_list(samples)}). Set sample (--sample) to the column with the bulk's names."
        )
    return counts.loc[list(matches)].rename(index=matches).groupby(level=0, observed=True).sum().astype(float)


def _convert_to_shares(table: KnownFractions, cell_types: pd.Index) -> KnownComposition:
    """Read values as shares of all cells if they leave room for the unlisted types, and otherwise as ratios."""
    is_incomplete = table.values.isna().any(axis="columns")
    reason = "has missing known fractions, so it does not calibrate"
    dropped = [
        Exclusion("known fractions", name, "", reason, "missing_values") for name in table.values.index[is_incomplete]
    ]
    if not is_incomplete.all():
        table = replace(table, values=table.values[~is_incomplete], unmatched=table.unmatched[~is_incomplete])
    # Samples without known fractions are the ones to be calibrated, not exclusions.
    dropped += [record._replace(kind="known fractions") for record in table.dropped if record.code != "missing_values"]
    reason = "has known fractions but is not in the reference"
    dropped += [Exclusion("column", name, "", reason, "unmatched") for name in table.unmatched]
    membership = table.get_membership(cell_types)
    is_unlisted = ~membership.any()
    totals = table.values.sum(axis="columns") + table.unmatched.sum(axis="columns")
    unit = 1 if totals.max() <= _MAX_TOTAL else 100
    # Whole numbers of several classes may be cell counts, whose total says nothing.
    is_counts = len(membership) > 1 and unit > 1 and (table.values % 1 == 0).all(axis=None)
    has_remainder = totals.max() <= unit * _MAX_TOTAL and totals.mean() < unit * _COMPLETE_TOTAL and not is_counts
    if has_remainder and is_unlisted.any():
        table.compute_shares()  # Refuses missing and negative values.
        shares = table.values.assign(**{REMAINDER: (unit - totals).clip(lower=0)})
        membership.loc[REMAINDER] = is_unlisted.astype(float)
        return KnownComposition(_normalize_rows(shares), membership, dropped)
    if len(membership) < 2:
        raise InputError(
            f"{table.name} matches only {format_name_list(membership.index)} of the reference's types "
            f"({format_name_list(cell_types, 10)}). Give that type alone as a share of all cells, or translate further "
            "labels with label_map (--label-map)."
        )
    return KnownComposition(table.normalize_rows(), membership, dropped)


def _normalize_rows(table: pd.DataFrame) -> pd.DataFrame:
    return table.div(table.sum(axis="columns"), axis="index")
