"""The declaration of an analysis of a fitted model. `registry.py` lists the declared ones."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd

from cellchoir.aggregation.studies import Studies
from cellchoir.design.specification import Design
from cellchoir.factor_model.model import FactorModel

type Tables = dict[str, pd.DataFrame]


@dataclass(frozen=True, kw_only=True)
class AnalysisContext:
    """What an analysis runs on.

    Attributes
    ----------
    model
        The fit. Its `analyses` hold the tables of the analyses that ran earlier.
    studies
        The pseudobulk profiles that the views were built from, if they are available.
    """

    model: FactorModel
    design: Design
    studies: Studies | None
    seed: int


@dataclass(frozen=True, kw_only=True)
class Analysis(ABC):
    """An analysis: how it runs, and its summary, report section and methods text.

    The fields of a subclass are its options, and are filled from the keywords of `find_programs` with the same names.

    Attributes
    ----------
    TITLE
        The heading of its report section, and the label of its progress bar.
    CAPTIONS
        The tables that the section shows, by name. The analysis has run if the first is in `model.analyses`.
    METHODS_TEXT
        Its sentences in the methods paragraph.
    SETTINGS
        The fields that are recorded in the model's settings.
    """

    TITLE: ClassVar[str]
    CAPTIONS: ClassVar[Mapping[str, str]]
    METHODS_TEXT: ClassVar[str] = ""
    SETTINGS: ClassVar[tuple[str, ...]] = ()

    def is_requested(self) -> bool:
        """Return whether the options ask for this analysis."""
        return True

    def validate(self, design: Design, studies: Studies | None) -> None:  # noqa: B027
        """Raise `InputError` if the analysis cannot run. This is called before the fit."""

    @abstractmethod
    def run(self, context: AnalysisContext) -> Tables:
        """Return tables by name, or none if the analysis does not apply. The table "dropped" holds exclusions."""

    @classmethod
    def has_run(cls, model: FactorModel) -> bool:
        """Return whether `model` holds this analysis. The methods below are called only if it does."""
        return next(iter(cls.CAPTIONS)) in model.analyses

    @classmethod
    def summarize(cls, model: FactorModel) -> Iterable[str]:
        """Return the analysis's own lines of the summary."""
        return ()

    @classmethod
    def describe_factor(cls, model: FactorModel, factor: str) -> str:
        """Return a sentence for the summary line of a `factor` that has a significant association."""
        return ""

    @classmethod
    def flag_factors(cls, model: FactorModel) -> Mapping[str, list[str]]:
        """Return warnings by factor, as predicates such as "is dominated by one sample"."""
        return {}

    @classmethod
    def describe_methods(cls, model: FactorModel) -> str:
        """Return `METHODS_TEXT`, unless the text depends on the model."""
        return cls.METHODS_TEXT


def prefix_tables(result: Any, prefix: str) -> Tables:
    """Name each table among the fields of a dataclass `<prefix>_<field>`, except `dropped`."""
    tables = {name: value for name, value in vars(result).items() if isinstance(value, pd.DataFrame)}
    return {name if name == "dropped" else f"{prefix}_{name}": table for name, table in tables.items()}
