"""`cellchoir project`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument

import cellchoir as cc
from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.flags import Flag, group_flags
from cellchoir.cli.runner import Run

_PROJECTION = group_flags(
    "Projection",
    classify=Flag(str, "COL", "Column of the model's samples to predict."),
    method=Flag(
        Literal["posterior", "pinv"],
        "posterior|pinv",
        "The posterior mean, or the paper's pseudo-inverse.",
        default="posterior",
    ),
    centre=Flag(bool, help="Centre on the new cohort's own means, after a change of platform.", default=False),
    view=Flag(list[str], "NAME=TABLE", "The new samples' rows of a table view.", parse=flags.parse_view_tables),
)
_AS_IN_FIT = group_flags(
    "As in the fit, if not set",
    sample=Flag(str, "COL"),
    cell_type=Flag(str, "COL"),
    study=Flag(str, "COL", "Column of studies."),
    batch=Flag(str, "COL", "Column of batches."),
    min_cells=Flag(int, "N", "Minimum number of cells in a pseudobulk profile.", bounds=(0, None)),
    subset=Flag(list[str], "COL=VALUE", "Keep the samples with this value, or with 'none' all samples."),
)


@define_command(_PROJECTION, _AS_IN_FIT, flags.DONOR, flags.ATLAS, flags.NAME_MAP, flags.SCHEDULER, flags.METADATA)
def project_samples(
    run: Run,
    model: Annotated[Path, Argument(help="A directory that `cellchoir programs` wrote.")],
    atlas: Annotated[list[Path], Argument(help="Raw counts of the new samples, as cells or as profiles.")],
    **options: Any,
) -> None:
    """Score new samples on a model's programs, and classify them.

    Example: `cellchoir project model new_cohort.h5ad --classify condition --out projected`
    """
    run.save(cc.project(model, atlas, **options))
