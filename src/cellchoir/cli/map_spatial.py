"""`cellchoir map-spatial`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import cellchoir as cc
from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.flags import Flag, group_flags
from cellchoir.cli.runner import Run

_SPOTS = group_flags(
    "Spots",
    proportions=Flag(str, "KEY", "Key in obsm of the spots' cell-type proportions."),
    reference=Flag(Path, "ATLAS", "An atlas to deconvolve the spots with, in place of --proportions."),
    cell_type=Flag(str, "COL", "The reference's column of cell types. The model's if not set."),
    smoothing=Flag(bool, help="Let neighbouring spots inform the deconvolution.", default=True),
    sample=Flag(str, "COL", "Column of obs that names each spot's sample. Detected if not set."),
    coordinates=Flag(str, "KEY", "Key in obsm of the spots' x and y.", default="spatial"),
    min_proportion=Flag(float, "X", "Minimum proportion of a spot at which a type is scored.", default=0.1),
    min_score=Flag(float, "X", "A spot is active above this score.", default=2.0),
    min_depth=Flag(float, "X", "Pool a spot with its neighbours up to this many counts.", default=1000),
    scale_genes=Flag(
        bool, help="Scale each gene over all spots. Otherwise log counts are scored as in the paper.", default=True
    ),
    radius=Flag(float, "X", "Radius of the widest spatial view, in spots.", default=5),
)


@define_command(_SPOTS, flags.DESIGN, flags.ADJUST, flags.SIGNATURE, flags.ATLAS, flags.NAME_MAP)
def map_spatial(
    run: Run,
    model: Annotated[Path, Argument(help="A directory that `cellchoir programs` wrote, or a table or GMT file.")],
    slides: Annotated[list[Path], Argument(help=".h5ad, Space Ranger or Xenium outputs, or Zarr stores.")],
    **options: Any,
) -> None:
    """Score programs in spatial transcriptomics slides, and deconvolve their spots.

    Example: `cellchoir map-spatial model slides/*.h5ad --proportions proportions --covariate condition --out maps`
    """
    run.save(cc.map_spatial(model, slides, **options))
