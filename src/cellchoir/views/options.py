"""The options that select and shape the views."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cellchoir.errors import InputError
from cellchoir.io.tables.samples import TableSource

type VariableGenes = Literal["scran", "pagoda", "all"]
type Weighting = Literal["counts", "none"]
type GeneFilters = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
type Subset = Mapping[str, object] | str | Sequence[str] | None

NO_SUBSET = "none"
_WEIGHTED_MIN_CELLS, _UNWEIGHTED_MIN_CELLS = 2, 25


@dataclass(frozen=True, kw_only=True)
class ViewOptions:
    """The keywords of `build_views`, which documents them. The properties hold their parsed values."""

    weighting: Weighting = "counts"
    min_cells: int | None = None
    min_count: float | None = None
    min_samples: int = 4
    variable_genes: VariableGenes = "scran"
    remove_background: bool = True
    composition: bool = False
    view: Mapping[str, TableSource] | None = None
    exclude_genes: GeneFilters = ()
    exclude_cell_type: str | Sequence[str] | None = ()
    subset: Subset = None

    def __post_init__(self) -> None:
        parse_subset(self.subset)
        if self.weighting not in ("counts", "none"):
            raise InputError(f"weighting is {self.weighting!r}. Choose 'counts' or 'none'.")
        if self.variable_genes not in ("scran", "pagoda", "all"):
            raise InputError(f"variable_genes is {self.variable_genes!r}. Choose 'scran', 'pagoda' or 'all'.")
        if self.min_count is not None and not self.min_count >= 0:
            raise InputError(f"min_count is {self.min_count}. Give a count, or leave it unset to follow the depth.")
        if self.min_samples < 3:
            raise InputError(f"min_samples is {self.min_samples}, but a view needs at least 3 samples. Raise it.")

    @property
    def is_count_aware(self) -> bool:
        """Whether the views are built for precision weights, and not by the thresholds of an unweighted fit."""
        return self.weighting == "counts" and self.min_count is None

    @property
    def resolved_min_cells(self) -> int:
        """`min_cells`, or its default."""
        default = _WEIGHTED_MIN_CELLS if self.is_count_aware else _UNWEIGHTED_MIN_CELLS
        return default if self.min_cells is None else self.min_cells

    @property
    def gene_patterns(self) -> list[str]:
        """The paths, gene names and regular expressions of `exclude_genes`."""
        return _list_strings(self.exclude_genes)

    @property
    def excluded_cell_types(self) -> list[str]:
        """The names in `exclude_cell_type`."""
        return _list_strings(self.exclude_cell_type)

    @property
    def subset_values(self) -> dict[str, list[str]]:
        """The accepted values of each column of `subset`."""
        return parse_subset(self.subset)

    def to_settings(self) -> dict[str, Any]:
        """Return the record that is stored with the views."""
        return vars(self) | {
            "min_cells": self.resolved_min_cells,
            "view": list(self.view or {}),
            "exclude_genes": self.gene_patterns,
            "exclude_cell_type": self.excluded_cell_types,
            "subset": [f"{name}={value}" for name, values in self.subset_values.items() for value in values],
        }


def parse_subset(subset: Subset) -> dict[str, list[str]]:
    """Collect the accepted values by column.

    Examples
    --------
    >>> parse_subset(["site=A", "site=B"]), parse_subset({"day": 3.0})
    ({'site': ['A', 'B']}, {'day': ['3']})
    """
    if isinstance(subset, Mapping):
        return {name: _list_strings(values) for name, values in subset.items()}
    conditions: dict[str, list[str]] = {}
    for text in _list_strings(subset):
        name, separator, value = text.partition("=")
        if name and separator:
            conditions.setdefault(name.strip(), []).append(value.strip())
        elif text != NO_SUBSET:
            raise InputError(f"subset (--subset) is {text!r}. Give COL=VALUE, and repeat it for further values.")
    return conditions


def _list_strings(value: object) -> list[str]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [] if value is None else [value]
    return [f"{item:g}" if isinstance(item, float) else str(item) for item in items]
