"""`cellchoir inspect`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, echo

import cellchoir as cc
from cellchoir.cli import flags
from cellchoir.cli.command import define_command


@define_command(flags.ATLAS)
def inspect_atlas(
    atlas: Annotated[list[Path], Argument(help="An atlas, in one file or several.")], **options: Any
) -> None:
    """Find an atlas's raw counts and sample columns, and print the command to run next.

    Example: `cellchoir inspect atlas.h5ad`
    """
    inspection = cc.inspect(atlas, **options)
    arguments = [*atlas, *(word for keyword, value in options.items() for word in (f"--{keyword}", value))]
    command = inspection.command(list(map(str, arguments)))
    echo(f"{inspection!r}\n\nThe roles are guesses. If they are right, run:\n{command}")
