"""Known cell fractions, matched to the cell types of a reference and the samples of a bulk."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.columns import is_id_column_name
from cellchoir.identifiers.labels import match_labels
from cellchoir.identifiers.maps import NO_MAPS, NameMaps
from cellchoir.identifiers.samples import match_samples
from cellchoir.identifiers.sources import describe_source
from cellchoir.io.tables import samples as sample_tables
from cellchoir.io.tables.numbers import is_number

type FractionsSource = sample_tables.TableSource | pd.Series | Mapping[str, float]

MAX_UNMATCHED = 0.25
_MAX_TOTAL, _ROUNDING_TOLERANCE = 1.1, 0.02  # Measured fractions rarely sum to exactly 1.
_LABEL_ADVICE = "translate the table's labels with label_map (--label-map)."


@dataclass(frozen=True, eq=False)
class KnownFractions:
    """A table of fractions, percentages or cell counts. A class is a set of reference types with one known value."""

    name: str  # The table's path or role, for messages.
    values: pd.DataFrame  # Matched samples, under the bulk's names, x classes, in the table's unit. NaN if missing.
    unmatched: pd.DataFrame  # The same samples x the numeric columns that match no reference type.
    classes: dict[str, str]  # From reference type to class. Types that the table does not cover are absent.
    dropped: list[Exclusion]  # Unmatched samples, and rows and columns that hold no fractions.

    def get_membership(self, cell_types: pd.Index) -> pd.DataFrame:
        """Return the indicator matrix of classes x `cell_types`."""
        indicators = np.equal.outer(self.values.columns.to_numpy(), cell_types.map(self.classes.get).to_numpy())
        return pd.DataFrame(indicators.astype(float), self.values.columns, cell_types)

    def normalize_rows(self) -> pd.DataFrame:
        """Return samples x classes, with each row scaled to sum to 1."""
        self._validate_values(self.values)
        totals = self.values.sum(axis="columns")
        if len(empty := totals.index[totals == 0]):
            raise InputError(f"{self.name}: the fractions of {format_name_list(empty)} are all zero. Remove them.")
        return self.values.div(totals, axis="index")

    def compute_shares(self, *, with_unmatched: bool = False) -> pd.DataFrame:
        """Return samples x classes as shares of all of a sample's cells, from fractions or percentages."""
        table = pd.concat([self.values, self.unmatched.fillna(0)], axis="columns")
        self._validate_values(table)
        totals = table.sum(axis="columns")
        units = np.where(totals > 10, 100, 1)
        if totals[sample := (totals / units).idxmax()] > _MAX_TOTAL * units[totals.index.get_loc(sample)]:
            raise InputError(
                f"{self.name}: the row of {sample!r} adds up to {totals[sample]:.4g}, not to 1 or 100. Give fractions "
                "or percentages of all cells, with no type counted twice and no other numeric columns."
            )
        return (table if with_unmatched else self.values).div(units, axis="index")

    def _validate_values(self, table: pd.DataFrame) -> None:
        for (sample, column), value in table.stack().loc[lambda v: ~v.between(0, np.inf, inclusive="left")].items():
            raise InputError(
                f"{self.name}: {column!r} in {sample!r} is {'missing' if np.isnan(value) else value}. "
                "Give a fraction of 0 or more, or remove the sample."
            )


def read_known_fractions(
    source: FractionsSource,
    cell_types: pd.Index,
    samples: pd.Index,
    *,
    maps: NameMaps = NO_MAPS,
    role: str = "the known fractions",
    broadcast: bool = True,
) -> KnownFractions:
    """Read a table in either orientation, whose labels may be finer or coarser than `cell_types` or cover only some.

    With `broadcast`, a single row that is not named after a sample applies to all `samples`. `role` names a table
    without a path in messages. Raises InputError if no sample or no type matches, or a matched column holds text.
    """
    name, dropped = describe_source(source, role), list[Exclusion]()
    table = _read_table(source, samples, role, dropped)
    row_hits, column_hits = (len(_match_classes(cell_types, axis, maps)[1]) for axis in table.axes)
    table = table.select_dtypes("number").T if row_hits > column_hits else table
    classes, column_classes = _match_classes(cell_types, table.columns, maps)
    if not classes:
        raise InputError(
            f"{name} ({format_name_list(table.columns, 10)}) and the reference ({format_name_list(cell_types, 10)}) "
            f"share no cell type. Use the same labels, or {_LABEL_ADVICE}"
        )
    numeric_columns, unmatched_columns = table.select_dtypes("number").columns, []
    for column in table:
        if column in column_classes:
            if column not in numeric_columns:
                raise sample_tables.build_non_numeric_error(table[column], name)
        elif sample_tables.TOTAL_ROW.fullmatch(column):
            dropped.append(Exclusion("column", column, "", "is a total", "summary"))
        elif column in numeric_columns:
            unmatched_columns.append(column)
        else:
            dropped.append(Exclusion("column", column, "", "holds text, not fractions", "annotation"))

    rows = {sample: row for row, sample in match_samples(samples, table.index).items()}
    if broadcast and len(table) == 1 and not rows:
        rows = dict.fromkeys(samples, table.index[0])
    if not rows:
        raise InputError(
            f"{name} ({format_name_list(table.index)}) and the bulk ({format_name_list(samples)}) share no sample. "
            f"Use the same names{', or give a single row for all samples' * broadcast}."
        )
    matched, extra_rows = samples.intersection(list(rows), sort=False), table.index.drop(list(set(rows.values())))
    dropped += [Exclusion("sample", s, "", "has no known fractions", "missing_values") for s in samples.drop(matched)]
    dropped += [Exclusion("sample", row, "", "has known fractions but no bulk", "unmatched") for row in extra_rows]
    table = table.loc[matched.map(rows), numeric_columns].astype(float).set_axis(matched.rename("sample"))
    # A negative value stays in place of the sum, so that validation finds it.
    grouped = table[list(column_classes)].T.groupby(column_classes)
    values = grouped.sum(skipna=False).mask(grouped.min() < 0, grouped.min()).T[list(dict.fromkeys(classes.values()))]
    return KnownFractions(name, values.rename_axis(columns="cell_type"), table[unmatched_columns], classes, dropped)


def read_complete_fractions(
    source: FractionsSource,
    cell_types: pd.Index,
    samples: pd.Index,
    *,
    maps: NameMaps = NO_MAPS,
    role: str = "the known fractions",
) -> tuple[pd.DataFrame, list[Exclusion]]:
    """Return samples x `cell_types` with rows that sum to 1, and the exclusions.

    Raises InputError if a type has no value of its own, or over `MAX_UNMATCHED` of a sample is of no reference type.
    """
    known = read_known_fractions(source, cell_types, samples, maps=maps, role=role)
    classes = pd.Series(known.classes).drop_duplicates(keep=False)
    if len(missing := cell_types.drop(classes.index)):
        raise InputError(
            f"{known.name}: no fraction is given for the reference's {format_name_list(missing, 10)}. The table has "
            f"{format_name_list(list(known.unmatched) or known.values, 10)}. Add a column for each (0 if the type is "
            f"absent), or {_LABEL_ADVICE}"
        )
    shares = known.compute_shares(with_unmatched=True)
    totals, others = shares.sum(axis="columns"), shares[known.unmatched.columns]
    unmatched = 1 - shares[classes].sum(axis="columns") / np.maximum(totals, 1)
    if unmatched[sample := unmatched.idxmax()] > MAX_UNMATCHED + 1e-9:
        present = others.columns[others.loc[sample] > 0]
        cause = (
            f"it lacks {format_name_list(present, 10)}" if len(present) else f"the row adds up to {totals[sample]:.0%}"
        )
        raise InputError(
            f"{known.name}: {unmatched[sample]:.0%} of the cells of {sample!r} are of no type in the reference "
            f"({cause}); the limit is {MAX_UNMATCHED:.0%}. The reference has {format_name_list(cell_types, 10)}. Use a "
            f"reference with all the main types, or {_LABEL_ADVICE}"
        )
    excluded = dict(others.max()) | ({"(unlisted)": 1 - totals.min()} if totals.min() < 1 - _ROUNDING_TOLERANCE else {})
    reason = "is not in the reference (up to {:.1%} of a sample); the rest were rescaled"
    dropped = [Exclusion("cell type", name, "", reason.format(share), "unmatched") for name, share in excluded.items()]
    fractions = known.normalize_rows()[classes[cell_types]].set_axis(cell_types.rename("cell_type"), axis="columns")
    return fractions, known.dropped + dropped


def _read_table(source: FractionsSource, samples: pd.Index, role: str, dropped: list[Exclusion]) -> pd.DataFrame:
    if isinstance(source, Mapping | pd.Series):
        source = pd.DataFrame([dict(source.items())], index=["all samples"])
    cells, name, delimiter = sample_tables.read_text_table(source, role, dropped=(unit_rows := list[Exclusion]()))
    title = cells.columns[0]
    if len(cells) == 1 and title and not is_id_column_name(title) and is_number(str(cells.iloc[0, 0])):
        dropped += unit_rows  # A single row needs no name.
        return sample_tables.infer_column_types(cells.set_axis(["all samples"]), name, delimiter)
    return sample_tables.read_sample_table(source, known=samples, dropped=dropped)


def _match_classes(cell_types: pd.Index, labels: pd.Index, maps: NameMaps) -> tuple[dict[str, str], dict[str, str]]:
    """Return the class of each matched reference type, and of each matched label of the table."""
    classes = match_labels(labels, cell_types, maps=maps)
    label_classes = {label: label for label in classes.values()}
    for label, cell_type in match_labels(cell_types, labels, maps=maps).items():
        if label not in label_classes:
            label_classes[label] = classes.setdefault(cell_type, cell_type)
    return {name: classes[name] for name in cell_types if name in classes}, label_classes
