"""`cellchoir weights`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument

import cellchoir as cc
from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.flags import Flag, group_flags
from cellchoir.cli.runner import Run

_CALIBRATION = group_flags(
    "Calibration",
    fractions=Flag(
        Path, "TABLE", "Known cell fractions or percentages: a row per sample, or one for all.", default=flags.REQUIRED
    ),
    estimator=Flag(
        Literal["profiles", "cells"],
        "profiles|cells",
        "Fit the types' mean profiles, or average the weights of single cells as the paper does.",
        default="profiles",
    ),
    drop_outliers=Flag(bool, help="First remove the genes on which bulk and reference disagree most.", default=False),
)


@define_command(flags.CELL_TYPE, flags.ATLAS, flags.BULK, flags.NAME_MAP, _CALIBRATION)
def estimate_weights(
    run: Run,
    reference: Annotated[Path, Argument(help="An .h5ad file of single cells.")],
    bulk: Annotated[list[Path], Argument(help="Counts, CPM or TPM, genes x samples; or a file per sample.")],
    **options: Any,
) -> None:
    """Learn each cell type's RNA content from bulk samples of known composition.

    Example: `cellchoir weights atlas.h5ad bulk.tsv --cell-type cell_type --fractions known.tsv --out weights`
    """
    run.save(cc.cell_weights(reference, bulk, options.pop("fractions"), **options))
