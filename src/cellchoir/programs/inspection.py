"""Inspect an atlas: where its counts are, the role of each column, and the command to run next."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from cellchoir.design.columns import is_numeric
from cellchoir.design.donors import find_donor_column
from cellchoir.design.metadata import extract_sample_columns
from cellchoir.errors import format_name_list
from cellchoir.identifiers.columns import normalize_column_name
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource
from cellchoir.io.tables.samples import TableSource

# Patterns for a column's name without case or punctuation, most specific first.
_SAMPLE = (
    r"(bio)?sample(id|name|uuid)?",
    r".*(sample|specimen|biopsy).*",
    r"origident|library(id)?|file",
    r".*(donor|patient|subject|individual|mouse|animal|replicate).*",
    r"batch",
)
_CELL_TYPE = (
    r"celltypes?",
    r".*(major|broad|coarse|lineage).*",
    r".*(celltype|annot|cellclass|cellontology).*",
    r".*(label|cellstate|ident).*",
    r".*(cluster|leiden|louvain).*",
)
_CONDITION = (r"condition|disease", r".*(condition|disease|diagnos|treat|stim|group|status|genotype|severity|time).*")
_MIN_SAMPLES, _MAX_CELL_TYPES, _MAX_GROUPS = 4, 200, 10
_MIN_SAMPLES_WITHOUT_GROUPS = 8
_MIN_CELLS_TO_TRY = (25, 10, 5)


@dataclass(frozen=True, repr=False)
class Inspection:
    """What an atlas holds. The named columns are guesses, and None where nothing fits.

    Attributes
    ----------
    columns
        A row per column of `obs`: its likely `role`, its number of `values`, and `examples`.
    cell_counts
        Samples x cell types, by the guessed columns.
    min_cells
        The highest of 25, 10 and 5 cells that a third of the cell types reach in half of the samples.
    """

    summary: str
    sample: str | None
    cell_type: str | None
    donor: str | None
    covariates: list[str]
    columns: pd.DataFrame
    cell_counts: pd.DataFrame
    min_cells: int

    def command(self, atlas: Sequence[str]) -> str:
        """Give the command to run next. `atlas` is the arguments that name the files and how to read them."""
        min_samples = _MIN_SAMPLES if self.covariates else _MIN_SAMPLES_WITHOUT_GROUPS
        if len(self.cell_counts) < min_samples and self.cell_type is not None:  # Too few samples: a reference.
            arguments = ["deconvolve", *atlas, "BULK", "--cell-type", self.cell_type, "--out", "fractions"]
        else:
            arguments = ["programs", *atlas, "--sample", self.sample or "COLUMN"]
            arguments += ["--cell-type", self.cell_type or "COLUMN"]
            arguments += [argument for name in self.covariates for argument in ("--covariate", name)]
            arguments += [] if self.donor is None else ["--donor", self.donor]
            arguments += ["--out", "model"]
        return shlex.join(["cellchoir", *arguments])

    def __repr__(self) -> str:
        parts = [self.summary] + [self.columns.to_string(justify="left", max_colwidth=48)] * len(self.columns[:1])
        if not self.cell_counts.empty:
            statistics = self.cell_counts.agg(["sum", "min", "median", "max"]).T.astype(int)
            statistics[f"samples with {self.min_cells}+"] = (self.cell_counts >= self.min_cells).sum()
            table = statistics.rename(columns={"sum": "cells"}).rename_axis(index=None).to_string(max_rows=60)
            parts.append(f"Cells per sample, in {len(self.cell_counts)} samples:\n{table}")
        return "\n\n".join(parts)


def inspect(atlas: AtlasSource, *, layer: str | None = None, labels: TableSource | None = None) -> Inspection:
    """Describe an atlas from its labels, without reading its counts. The arguments are those of `pseudobulk`."""
    with AtlasOptions(layer=layer, labels=labels).open(atlas) as cells:
        n_cells, n_values = cells.count_cells_per_row(), cells.obs.nunique()
    groups = n_values.index[n_values.between(1, max(n_cells.sum() / 5, 2))].drop("n_cells", errors="ignore")
    groups = [name for name in groups if cells.obs[name].dtype.kind != "f"]
    cell_type = _select_column((name for name in groups if 1 < n_values[name] <= _MAX_CELL_TYPES), _CELL_TYPE)
    sample = _select_sample_column([name for name in groups if name != cell_type], n_values)
    roles, counts, donor, covariates = {}, pd.DataFrame(), None, list[str]()
    if sample is not None:
        samples = cells.get_labels(sample, option="sample")
        table, _ = extract_sample_columns(cells.obs.drop(columns=["n_cells", sample], errors="ignore"), samples)
        if cell_type in table:  # It is constant within samples, whatever its name.
            cell_type = _select_column((name for name in groups if name not in table and name != sample), _CELL_TYPE)
        donor = find_donor_column(table)
        testable = [
            name for name in table if 1 < table[name].nunique() <= min(_MAX_GROUPS, len(table) / 2) and name != donor
        ]
        covariates = [name for name in [_select_column(testable, _CONDITION)] if name is not None]
        roles = {name: "number per sample" if is_numeric(column) else "per sample" for name, column in table.items()}
        if cell_type is not None:
            keys = [samples, cells.get_labels(cell_type, option="cell_type")]
            counts = pd.Series(n_cells).groupby(keys).sum().unstack(fill_value=0)
    roles |= {sample: "SAMPLE", cell_type: "CELL TYPE", donor: "DONOR"} | dict.fromkeys(covariates, "COVARIATE")
    columns = pd.DataFrame({"role": [roles.get(name, "") for name in cells.obs], "values": n_values})
    columns["examples"] = [format_name_list(column[:5000].dropna().unique(), 3) for _, column in cells.obs.items()]
    reached = [minimum for minimum in _MIN_CELLS_TO_TRY if counts.empty or (counts.median() >= minimum).mean() >= 1 / 3]
    size = f"{len(n_cells):,} profiles of {n_cells.sum():,} cells" if (n_cells > 1).any() else f"{len(n_cells):,} cells"
    summary = f"{cells.name}: {size} x {len(cells.var):,} genes ({format_name_list(cells.var.index, 3)})."
    summary += f" The raw counts are in {cells.counts_source}."
    summary += " It has no labels: give a table of them with --labels." * (cell_type is None and len(columns) < 2)
    return Inspection(summary, sample, cell_type, donor, covariates, columns, counts, max(reached, default=5))


def _rank_column_name(name: str, patterns: Sequence[str]) -> int:
    # Ontology ids repeat a column of names, less legibly.
    matches = (rank for rank, pattern in enumerate(patterns) if re.fullmatch(pattern, normalize_column_name(name)))
    return len(patterns) if normalize_column_name(name).endswith("termid") else next(matches, len(patterns))


def _select_column(names: Iterable[str], patterns: Sequence[str]) -> str | None:
    best = min(names, key=lambda name: _rank_column_name(name, patterns), default=None)
    return best if best is not None and _rank_column_name(best, patterns) < len(patterns) else None


def _select_sample_column(names: list[str], n_values: pd.Series) -> str | None:
    """Prefer a column with enough values to compare, then the most specific name, then the most values."""
    ordered = sorted(names, key=lambda name: -n_values[name])
    large = (name for name in ordered if n_values[name] >= _MIN_SAMPLES)
    return _select_column(large, _SAMPLE) or _select_column(ordered, _SAMPLE)
