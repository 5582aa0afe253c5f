"""The kinds of view. Each has one transform from its input to its values, for both the fit and projection."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from cellchoir.design.composition import compute_centred_log_ratios
from cellchoir.errors import InputError

EXPRESSION, COMPOSITION, TABLE = "expression", "composition", "table"
LIGAND_RECEPTOR = "ligand-receptor"


@dataclass(frozen=True)
class ViewKind:
    """How the fit and projection treat one kind of view.

    Attributes
    ----------
    transform
        Maps samples x features to the view's values, each row independently, with NaN for missing. Gene counts
        have been through `Normalisation.transform` by then, which has fitted parameters.
    is_scaled
        Whether each feature has its own unit, so that the fit scales it to unit variance.
    is_relative
        Whether the values of a sample with missing features are defined only up to a constant.
    """

    transform: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame.copy
    is_scaled: bool = False
    is_relative: bool = False


def _transform_composition(counts: pd.DataFrame) -> pd.DataFrame:
    if (counts < 0).any(axis=None) or 0 < counts.max(axis=None) < 1:
        raise InputError("A composition view needs counts, but the table has negative values or fractions.")
    return compute_centred_log_ratios(counts)


VIEW_KINDS = {
    EXPRESSION: ViewKind(),
    COMPOSITION: ViewKind(_transform_composition, is_relative=True),
    TABLE: ViewKind(is_scaled=True),
    LIGAND_RECEPTOR: ViewKind(),
}


def parse_view_name(text: str) -> tuple[str, str]:
    """Split a table's `NAME` or `NAME:KIND` into its name and kind.

    Examples
    --------
    >>> parse_view_name("flow:composition"), parse_view_name("day:1")
    (('flow', 'composition'), ('day:1', 'table'))
    """
    name, _, kind = text.rpartition(":")
    return (name, kind) if name and kind in VIEW_KINDS and kind != EXPRESSION else (text, TABLE)
