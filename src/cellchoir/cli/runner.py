"""The lifecycle of a command: destination check, progress, error handling, saving and the summary."""

import io
import logging
import shutil
import sys
import textwrap
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import cellchoir as cc
from cellchoir import progress

if TYPE_CHECKING:
    from rich.progress import Progress

    from cellchoir.results.base import Result


@dataclass
class Run:
    """One run of a command, which shows and times its steps and writes its directory."""

    out: Path
    force: bool
    inputs: Sequence[Path]
    display: Progress
    findings: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)

    def save(self, result: Result) -> None:
        """Write a result and its report, and keep its summary."""
        with self.open_directory(result.KIND, result.settings) as directory:
            self.findings += self.write_result(result, directory)

    def write_result(self, result: Result, directory: Path) -> list[str]:
        """Write a result's files and its report into an existing directory, and return its summary."""
        with progress.track_step("Writing the tables"):
            result.write_files(directory)
        with progress.track_step("Drawing the report"):
            from cellchoir.report.page import write_page

            findings = result.findings()
            write_page(result, findings, directory / "report.html")
        return findings

    @contextmanager
    def open_directory(self, kind: str, settings: Mapping[str, Any]) -> Iterator[Path]:
        """Yield a staging directory, which gets its `run.json` and is committed when the context exits."""
        from cellchoir.results.directory import open_output_directory
        from cellchoir.results.run_record import write_run_record

        # On a full disk h5py prints a traceback for each object that it cannot close. The one error says enough.
        with redirect_stderr(io.StringIO()) as captured, open_output_directory(self.out, force=self.force) as directory:
            yield directory
            write_run_record(directory, kind=kind, settings=settings, inputs=self.inputs, timings=self.timings)
        sys.stderr.write(captured.getvalue())

    @contextmanager
    def display_step(self, name: str, total: float | None) -> Iterator[progress.Advance]:
        """Show and time one step."""
        task, start = self.display.add_task(name, total=total), time.perf_counter()
        try:
            yield lambda amount: self.display.advance(task, amount)
        finally:
            self.display.remove_task(task)
            self.timings[name] = round(self.timings.get(name, 0) + time.perf_counter() - start, 3)


@contextmanager
def handle_input_errors() -> Iterator[None]:
    """End a command with one message, and no traceback, on an `InputError` (status 2) or a `MemoryError`."""
    try:
        yield
    except cc.InputError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    except MemoryError as error:
        typer.echo(f"Error: out of memory ({error}). Use a larger machine, or fewer samples or cell types.", err=True)
        raise typer.Exit(1) from None


@contextmanager
def _print_warnings(findings: list[str]) -> Iterator[None]:
    """Collect warnings and log records, and on success print each message once, unless `findings` has it."""
    logger, logged = logging.getLogger("cellchoir"), BufferingHandler(sys.maxsize)
    logged.setLevel(logging.WARNING)
    logger.addHandler(logged)
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    finally:
        logger.removeHandler(logged)
    for message in dict.fromkeys([*(r.getMessage() for r in logged.buffer), *(str(w.message) for w in caught)]):
        if not any(message in line for line in findings):
            typer.echo(f"Warning: {message}", err=True)


@contextmanager
def run_command(out: Path, *, force: bool, quiet: bool, inputs: Sequence[Path]) -> Iterator[Run]:
    """Run a command's body. An `InputError` ends it with one message and status 2."""
    import pandas as pd
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from cellchoir.results.directory import check_output_directory

    console = Console(file=sys.stderr)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    display = Progress(*columns, console=console, transient=True, disable=quiet or not console.is_terminal)
    run = Run(out, force, inputs, display)
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # Its notes on fonts and caches are not the user's concern.
    with handle_input_errors():
        check_output_directory(out, force=force, inputs=run.inputs)
        # Where pyarrow is installed, its strings make many lookups of genes several times slower.
        plain_strings = pd.option_context("mode.string_storage", "python")
        with (
            _print_warnings([] if quiet else run.findings),
            display,
            progress.attach_listener(run.display_step),
            plain_strings,
        ):
            yield run
    if not quiet:
        typer.echo("\n".join([*map(_format_finding, run.findings), f"Wrote {out}"]))


def _format_finding(line: str) -> str:
    """Make a line an item of a list, wrapped at words, on a terminal. A pipe gets it unchanged."""
    if not sys.stdout.isatty():
        return line
    width = shutil.get_terminal_size().columns
    return textwrap.fill(line, width, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
