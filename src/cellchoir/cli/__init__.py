"""The command line: one short file per command, which parses, calls the public API and saves."""

import atexit
import gc
import os
import sys
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Annotated

import typer

from cellchoir.cli.command import SectionedCommand

# Each command's module and function, in the order of the help.
_COMMANDS = {
    "demo": "demo:run_demo",
    "inspect": "inspect:inspect_atlas",
    "pseudobulk": "pseudobulk:sum_cells",
    "programs": "programs:find_programs",
    "project": "project:project_samples",
    "map-bulk": "map_bulk:map_bulk",
    "map-spatial": "map_spatial:map_spatial",
    "weights": "weights:estimate_weights",
    "deconvolve": "deconvolve:deconvolve_bulk",
    "compare-weights": "compare_weights:compare_weights",
    "benchmark": "benchmark:benchmark_methods",
    "export-mofa": "mofa:export_mofa",
    "import-mofa": "mofa:import_mofa",
}

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name, _path in _COMMANDS.items():
    _function = resolve_name(f"cellchoir.cli.{_path}")
    app.command(_name, cls=SectionedCommand, short_help=_function.__doc__.partition("\n")[0])(_function)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"cellchoir {version('cellchoir')}")
        raise typer.Exit


@app.callback()
def _parse_global_flags(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find what a tissue's cell types do together, and which cells are in a bulk sample."""


def main() -> None:
    """Run the command line."""
    # Imports create many long-lived objects. Garbage collection passes over them dominate a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app()
    except SystemExit as exit_request:
        if exit_request.code == 2 and "h5py" in sys.modules:  # After a failed write, HDF5 crashes as it shuts down.
            sys.stdout.flush()
            os._exit(2)
        raise
