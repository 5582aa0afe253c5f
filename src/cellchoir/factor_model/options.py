"""The options of a fit."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from cellchoir.design.columns import Columns, normalize_column_names
from cellchoir.errors import InputError

MIN_SAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The keywords of `fit_programs` that shape the model."""

    n_factors: int | Literal["auto"] = "auto"
    weighting: Literal["counts", "none"] = "counts"
    sparse_loadings: bool = False
    study: str | None = None
    batch: str | None = None
    regress_out: Columns = ()
    donor: str | None = None
    max_iter: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        if self.weighting not in ("counts", "none"):
            raise InputError(f"weighting is {self.weighting!r}. Choose 'counts' or 'none'.")
        if not isinstance(self.batch, str | None):
            raise InputError(
                f"batch is {self.batch!r}, but it takes one column. Use regress_out (--regress-out) for several."
            )
        if self.max_iter < 1:
            raise InputError(f"max_iter is {self.max_iter}. Allow at least one iteration.")

    def validate_sample_count(self, sample_count: int) -> None:
        """Raise `InputError` if `sample_count` is too small for a fit, or for `n_factors`."""
        if sample_count < MIN_SAMPLES:
            raise InputError(
                f"There are only {sample_count} samples, and a fit needs at least {MIN_SAMPLES}. Add samples."
            )
        requested = self.n_factors
        if requested != "auto" and not (isinstance(requested, Integral) and 0 < int(requested) < sample_count):
            raise InputError(
                f"n_factors (--factors) is {requested!r}, but {sample_count} samples allow 1 to {sample_count - 1} "
                "factors. Give such a number, or 'auto'."
            )

    def to_settings(self) -> dict[str, Any]:
        """Return the options under their stored keys."""
        return vars(self) | {"regress_out": normalize_column_names(self.regress_out)}
