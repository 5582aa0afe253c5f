"""`cellchoir compare-weights`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument

import cellchoir as cc
from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.flags import Flag, group_flags
from cellchoir.cli.runner import Run

_COMPARISON = group_flags(
    "Comparison",
    groups=Flag(
        Path,
        "TABLE",
        "A row per sample, its name first, with group and optionally organ and folder.",
        default=flags.REQUIRED,
    ),
    replicates=Flag(
        Literal["samples", "cell-pairs"],
        "samples|cell-pairs",
        "Bulk samples, or pairs of cells as in the paper, which find changes even within one tissue.",
        default="samples",
    ),
    donor=Flag(str, "COL", "Column of the groups that names the donor, or 'none'. By default it is detected."),
    reference_level=Flag(list[str], "COL=LEVEL"),
    classify=Flag(bool, help="Predict held-out samples' groups. Needs the ml extra.", default=True),
)


@define_command(_COMPARISON)
def compare_weights(
    run: Run,
    folders: Annotated[list[Path], Argument(help="Directories that `cellchoir weights` wrote.")],
    **options: Any,
) -> None:
    """Test whether the RNA content of cell types differs between groups of samples.

    Example: `cellchoir compare-weights young old --groups groups.tsv --out ageing`
    """
    run.save(cc.compare_weights(folders, options.pop("groups"), **options))
