"""`cellchoir deconvolve`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import cellchoir as cc
from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.flags import Flag, group_flags
from cellchoir.cli.runner import Run

_METHOD = group_flags(
    "Method",
    method=Flag(
        str, "NAME", "choir, dwls, vscrnaseq (needs --weights), music, scdc or bisque (--donor).", default="choir"
    ),
    per_sample=Flag(bool, help="Fit each sample alone, without the effects that the cohort shares.", default=False),
    cohort_effects=Flag(Path, "DIRECTORY", "An earlier result, whose effects and calibration score these samples."),
    expression=Flag(bool, help="Estimate each cell type's expression in each sample.", default=False),
    programs=Flag(Path, "MODEL", "A directory that `cellchoir programs` wrote, to fit its scores too."),
    prior=Flag(Path, "TABLE", "For vscrnaseq: the expected fraction of each type."),
    draws=Flag(int, "N", "For vscrnaseq: the number of posterior draws."),
)
_CALIBRATION = group_flags(
    "RNA content and calibration",
    content=flags.CONTENT,
    known_fractions=Flag(Path, "TABLE", "Measured cell fractions of some samples, which calibrate the rest."),
    sample=Flag(str, "COL", "Column of samples. Bulk samples of the same name take its cell counts as known."),
    expected_fractions=Flag(Path, "TABLE", "One row: the mean composition of the cohort, or of its reference level."),
    weights=Flag(Path, "DIRECTORY", "A directory that `cellchoir weights` wrote."),
)
_CELL_TYPE = group_flags("Input", cell_type=Flag(str, "COL", "Column of cell types. A signature table needs none."))


@define_command(
    _CELL_TYPE, flags.ATLAS, flags.BULK, flags.NAME_MAP, _METHOD, _CALIBRATION, flags.DESIGN, flags.ADJUST, flags.DONOR
)
def deconvolve_bulk(
    run: Run,
    reference: Annotated[Path, Argument(help="An .h5ad, .h5mu, Zarr or Cell Ranger atlas, or a signature table.")],
    bulk: Annotated[list[Path], Argument(help="Counts, CPM or TPM, genes x samples: a file, or one for each sample.")],
    **options: Any,
) -> None:
    """Estimate the fractions of cells, and of RNA, in bulk samples.

    Example: `cellchoir deconvolve atlas.h5ad bulk.tsv --cell-type cell_type --out fractions`
    """
    run.save(cc.deconvolve(reference, bulk, **options))
