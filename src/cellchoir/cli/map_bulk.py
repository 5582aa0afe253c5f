"""`cellchoir map-bulk`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import cellchoir as cc
from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.flags import Flag, group_flags
from cellchoir.cli.runner import Run

_STUDY = group_flags(
    "Study design",
    study=Flag(str, "COL", "Column of studies, in place of one per file."),
    fractions=Flag(
        list[Path], "PATH", "Cell-type fractions, as a table or a deconvolve result, to compare with scores."
    ),
)


@define_command(flags.DESIGN, flags.ADJUST, _STUDY, flags.SIGNATURE, flags.GENE_MAP, flags.TRANSCRIPTS)
def map_bulk(
    run: Run,
    model: Annotated[Path, Argument(help="A directory that `cellchoir programs` wrote, or a table or GMT file.")],
    bulk: Annotated[list[Path], Argument(help="Counts, CPM, TPM or logs, genes x samples: a file for each study.")],
    **options: Any,
) -> None:
    """Score programs in bulk studies, and test them within and across the studies.

    Example: `cellchoir map-bulk model bulk.tsv --metadata samples.tsv --covariate condition --out bulk_scores`
    """
    run.save(cc.map_bulk(model, bulk, **options))
