"""`cellchoir export-mofa` and `cellchoir import-mofa`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import cellchoir as cc
from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.runner import Run


@define_command()
def export_mofa(
    run: Run, model: Annotated[Path, Argument(help="A directory that `programs` wrote.")], *, seed: int
) -> None:
    """Write a model as `model.hdf5`, in the layout of MOFA2 and mofax.

    Example: `cellchoir export-mofa model --out mofa`
    """
    fitted = cc.load(model)
    with run.open_directory("MOFA file", {"seed": seed}) as directory:
        cc.export_mofa(fitted, directory / "model.hdf5")
    factor_count, view_count = fitted.scores.shape[1], len(fitted.views)
    factors, views = f"{factor_count} factor{'s' * (factor_count != 1)}", f"{view_count} view{'s' * (view_count != 1)}"
    run.findings.append(f"Exported {factors} of {views} to model.hdf5.")


@define_command(flags.METADATA)
def import_mofa(
    run: Run, path: Annotated[Path, Argument(help="The .hdf5 file of a MOFA model.")], *, seed: int, **options: Any
) -> None:
    """Convert a MOFA model into a result that the other commands can open.

    Example: `cellchoir import-mofa model.hdf5 --out model`
    """
    model = cc.import_mofa(path, **options)
    run.save(replace(model, analyses={"signatures": cc.signatures(model)}))
