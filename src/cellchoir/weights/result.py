"""The result of `cell_weights`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd

from cellchoir.errors import format_name_list
from cellchoir.results.conversion import ConvertibleResult

_MIN_F1 = _MIN_CORRELATION = 0.8
_FORMAT1_CODES = {
    "in no calibration sample": "absent",
    "never mixed with another type": "unmixed",
    "fewer than 5 reference cells": "too_few_cells",
    "too alike to another type": "collinear",
    "interval wider than 5-fold": "wide_interval",
    "no identified type to compare with": "no_ratio",
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CellWeights(ConvertibleResult):
    """RNA per cell of each cell type, learnt from bulk samples of known composition.

    Weights are relative: the average cell of the mean calibration composition weighs 1. They count the RNA of all
    the reference's genes except spike-ins and known artefacts.

    Attributes
    ----------
    weights
        By cell type: `weight`, its 90% interval `lower` and `upper`, `identified`, the `reason` if it is not, the
        reference's `n_cells`, and a fixed `code` for the reason. The interval is for the weight as RNA content.
        `calibration_span` is upper / lower of the narrower one that holds for calibration on the same platform.
    bulk
        The calibration samples x the genes shared with the reference, under the reference's names, on a linear scale.
    fractions
        The calibration samples x cell types: the known cell fractions, which sum to 1.
    sample_weights
        Samples x cell types, each sample fitted alone. Missing where a type is absent or the sample is pure.
    cell_weights
        By drawn cell: `cell_type`, and the mean `weight`, `sd` and 5th and 95th percentiles (`lower`, `upper`) of its
        `n_fits` fits. A type's cells average to its weight.
    signature
        By gene, most important first: the forest's `importance`, and whether the gene is `used`.
    classification
        By cell type: the forest's `f1` on its `n_held_out` cells.
    reconstitution
        The median over draws of Pearson's r between synthetic and real bulk,
        `r_weighted` and `r_unweighted`, by `sample`, `n_genes` and `genes`
        (fitted or held out). `chosen` marks the number of genes that was used.
    reconstitution_draws
        The same for each `draw` of cells.
    sensitivity
        The `weight` of each `cell_type` from fits of `n_drawn` single cells, of which `n_available` could be had.
    profiles
        The reference's pooled counts per million of the counted genes, cell types x genes.
    mean_cpm
        The mean over drawn cells of each cell's counts per million, cell types x the shared genes.
    cell_means, cell_variances
        The paper's mean and variance of weighted cells, cell types x genes. Only the estimator "cells" gives them.
    overlap
        One sentence on how many genes the reference and the bulk share.
    """

    KIND: ClassVar[str] = "weights"
    MATRIX: ClassVar[str] = "sample_weights"

    weights: pd.DataFrame
    bulk: pd.DataFrame
    fractions: pd.DataFrame
    sample_weights: pd.DataFrame
    cell_weights: pd.DataFrame
    signature: pd.DataFrame
    classification: pd.DataFrame
    reconstitution: pd.DataFrame
    sensitivity: pd.DataFrame
    profiles: pd.DataFrame
    cell_means: pd.DataFrame | None
    cell_variances: pd.DataFrame | None
    overlap: str
    reconstitution_draws: pd.DataFrame | None = None
    mean_cpm: pd.DataFrame | None = None

    def get_calibration_factors(self) -> pd.DataFrame:
        """Return `weights` as factors that turn RNA fractions into cell fractions on the calibration's platform.

        A platform effect that all markers of a type share cancels there, so the intervals are narrower. The factors
        count the RNA of all genes, including any outliers that were dropped.
        """
        table = self.weights
        if "calibration_span" not in table:
            return table
        weight = table["weight"] * self.profiles.sum(axis="columns") / 1e6
        margin, is_identified = table["calibration_span"] ** 0.5, table["identified"] | (table["code"] == "platform")
        return table.assign(weight=weight, lower=weight / margin, upper=weight * margin, identified=is_identified)

    def findings(self) -> list[str]:
        """Summarize the extreme weights, the types that are not identified, and the reconstitution."""
        n_samples = len(self.fractions)
        lines = [f"Weighed {len(self.weights)} cell types in {n_samples} bulk sample{'s' * (n_samples > 1)}."]
        usable = self.weights[self.get_calibration_factors()["identified"]].sort_values("weight")
        if len(usable):
            least, most = (
                f"{row.Index!r} weighs {rank} ({row.weight:.3g}; 90% interval {row.lower:.3g} to {row.upper:.3g})"
                for rank, row in zip(("least", "most"), usable.iloc[[0, -1]].itertuples(), strict=True)
            )
            lines[0] += f" {most} and {least}, where the mean cell weighs 1."
        flagged = self.weights[~self.weights["identified"]].groupby("reason").groups.items()
        if reasons := [f"({reason}): {format_name_list(names, 10)}" for reason, names in flagged]:
            lines.append(f"Not identified {'; '.join(reasons)}.")
        chosen = self.reconstitution[self.reconstitution["chosen"]]
        r = chosen.groupby("genes")[["r_weighted", "r_unweighted"]].median()
        fitted, held_out = (f"{with_:.2f} ({without:.2f} without weights)" for with_, without in r.to_numpy())
        lines.append(
            f"Weighted cells reconstitute the {'median ' * (n_samples > 1)}bulk at r = {fitted} on "
            f"{self.signature['used'].sum()} signature genes, and at {held_out} on held-out genes."
        )
        poor = chosen.loc[(chosen["genes"] == "fitted") & (chosen["r_weighted"] < _MIN_CORRELATION), "sample"]
        if 0 < len(poor) < n_samples / 2:  # The median hides these.
            lines.append(f"Reconstitution r below {_MIN_CORRELATION} on the signature genes: {format_name_list(poor)}.")
        if len(confused := self.classification.index[self.classification["f1"] < _MIN_F1]):
            lines.append(f"Held-out F1 of the cell classifier below {_MIN_F1}: {format_name_list(confused, 10)}.")
        if self.settings.get("aggregated"):
            lines.append("The reference is aggregated, so its profiles stand in for single cells.")
        if n_samples == 1:
            lines.append("With one bulk sample, the intervals leave out variation between samples.")
        for kind, subject in (("cell type", "Known types that the reference lacks"), ("sample", "Samples")):
            if len(names := self.dropped.loc[self.dropped["kind"] == kind, "name"]):
                lines.append(f"{subject} were left out: {format_name_list(names)}.")
        return [*lines, self.overlap]

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes."""
        labelled = ("weights", "cell_weights", "sample_weights", "signature", "classification")
        tables = {name: getattr(self, name).reset_index(allow_duplicates=True) for name in labelled}
        for name in ("reconstitution", "reconstitution_draws", "sensitivity"):
            if getattr(self, name) is not None:
                tables[name] = getattr(self, name)
        return tables | super().tables()

    @classmethod
    def _upgrade_format1(cls, fields: dict[str, Any]) -> dict[str, Any]:
        codes = fields["weights"]["reason"].replace(_FORMAT1_CODES)
        return super()._upgrade_format1(fields) | {"weights": fields["weights"].assign(code=codes)}
