"""`cellchoir benchmark`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import cellchoir as cc
from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.flags import Flag, group_flags
from cellchoir.cli.runner import Run

_ATLAS_TRUTH = group_flags(
    "Test on an atlas's own samples",
    atlas=Flag(Path, "FILE", "Cells to sum and score; may be the reference."),
    sample=Flag(str, "COL"),
    folds=Flag(int, "N", "Maximum number of cross-validation folds of donors.", default=10),
)
_BULK_TRUTH = group_flags(
    "Test on bulk with known truth",
    bulk=Flag(list[Path], "TABLE", "Counts, CPM or TPM."),
    truth=Flag(Path, "TABLE", "Cell fractions, samples x types."),
)
_CELL_TYPE = group_flags("Input", cell_type=Flag(str, "COL", "Column of cell types. A signature table needs none."))
_METHODS = group_flags(
    "Methods",
    method=Flag(list[str], "NAME", "A method to run. All that can run, if not set."),
    weights=Flag(Path, "DIRECTORY", "Weights learnt on other samples."),
    content=flags.CONTENT,
)


@define_command(_CELL_TYPE, flags.DONOR, flags.ATLAS, flags.BULK, flags.NAME_MAP, _ATLAS_TRUTH, _BULK_TRUTH, _METHODS)
def benchmark_methods(
    run: Run,
    reference: Annotated[Path, Argument(help="An atlas of cells or of summed profiles, or a signature table.")],
    **options: Any,
) -> None:
    """Rank the deconvolution methods on samples of known composition.

    Example: `cellchoir benchmark atlas.h5ad --cell-type cell_type --atlas atlas.h5ad --sample sample --out ranking`
    """
    run.save(cc.benchmark(reference, **options))
