"""The study-design options that every command shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cellchoir.design.columns import Columns, normalize_column_names
from cellchoir.design.levels import OrdinalLevels, ReferenceLevels, parse_ordinal_levels, parse_reference_levels
from cellchoir.errors import InputError

type SurvivalColumns = str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class DesignOptions:
    """The public keywords as the caller gave them; the properties hold their parsed values."""

    covariate: Columns = ()
    donor: str | None = None
    adjust: Columns = ()
    formula: str | None = None
    reference_level: ReferenceLevels | None = None
    ordinal: OrdinalLevels | None = None
    categorical: Columns = ()
    survival: SurvivalColumns | None = None

    def __post_init__(self) -> None:
        self.to_settings()  # Report a syntax error before any file is read.

    @property
    def covariate_names(self) -> list[str]:
        """The columns named by `covariate`."""
        return normalize_column_names(self.covariate)

    @property
    def adjust_names(self) -> list[str]:
        """The columns named by `adjust`."""
        return normalize_column_names(self.adjust)

    @property
    def categorical_names(self) -> list[str]:
        """The columns named by `categorical`."""
        return normalize_column_names(self.categorical)

    @property
    def reference_levels(self) -> dict[str, str]:
        """The reference level of each column that was given one."""
        return parse_reference_levels(self.reference_level)

    @property
    def ordinal_levels(self) -> dict[str, list[str]]:
        """The levels of each ordinal column, in increasing order."""
        return parse_ordinal_levels(self.ordinal)

    @property
    def survival_names(self) -> list[str]:
        """The time column and the event column, or neither."""
        if not self.survival:
            return []
        names = self.survival.split(",") if isinstance(self.survival, str) else self.survival
        if isinstance(names, Mapping) or len(set(names)) != 2 or len(names) != 2:
            raise InputError(f"survival is {self.survival!r}; expected two columns, as TIME,EVENT.")
        return [name.strip() for name in names]

    @property
    def has_terms(self) -> bool:
        """Whether anything is to be tested."""
        return any((self.covariate_names, self.formula, self.ordinal, self.categorical_names, self.survival))

    def to_settings(self) -> dict[str, Any]:
        """Return the options in JSON types, under their keywords."""
        return vars(self) | {
            "covariate": self.covariate_names,
            "adjust": self.adjust_names,
            "reference_level": self.reference_levels,
            "ordinal": self.ordinal_levels,
            "categorical": self.categorical_names,
            "survival": self.survival_names,
        }
