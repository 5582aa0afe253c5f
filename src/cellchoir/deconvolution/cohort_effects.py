"""What `choir` learns from a cohort, kept so that later samples can be scored alike."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd


class CalibrationSamples(NamedTuple):
    """Outside information on composition. A class is a set of cell types with one known value."""

    estimates: pd.DataFrame  # Samples x cell types: the uncalibrated cell fractions.
    shares: pd.DataFrame  # The same samples, or one row for their mean, x classes. Rows sum to 1.
    membership: pd.DataFrame  # Classes x cell types: 0 or 1.


@dataclass(frozen=True, kw_only=True, eq=False)
class CohortEffects:
    """The effects that the samples of a cohort share.

    Attributes
    ----------
    genes
        By marker: the `factor` by which the cohort exceeds the reference's mixture, and its centred log `level`.
    cell_types
        By type: the `log_bias` added to its amounts; its RNA `content` before calibration and that value's `log_sd`;
        and the reference's `total` count, which identifies the reference.
    covariance, platform_variance
        Of the shared error of log amounts and scores, and of the residuals against the reference.
    content_source, has_content
        Where the content came from, and whether anything informed it.
    is_microarray
        Whether the samples were quantile-normalized as arrays.
    known, expected
        The samples of known composition, and those whose mean composition was given.
    """

    genes: pd.DataFrame
    cell_types: pd.DataFrame
    covariance: np.ndarray
    platform_variance: float
    content_source: str
    has_content: bool
    is_microarray: bool
    known: CalibrationSamples | None = None
    expected: CalibrationSamples | None = None

    def to_fields(self) -> dict[str, Any]:
        """Return the fields in types that a result's store accepts."""
        return {
            name: value._asdict() if isinstance(value, CalibrationSamples) else value
            for name, value in vars(self).items()
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Undo `to_fields`."""
        nested: dict[str, Any] = {
            name: CalibrationSamples(**value) for name, value in fields.items() if isinstance(value, dict)
        }
        return cls(**fields | nested)
