"""Output directories: validation of the destination, and atomic creation."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from cellchoir.errors import InputError, format_name_list
from cellchoir.results.run_record import RUN_RECORD_NAME, DirectoryPath, is_system_file, list_files, read_run_record
from cellchoir.results.staging import commit_directory, create_staging_directory, supports_locks

_JUPYTER_CHECKPOINT = re.compile(r"\.ipynb_checkpoints/(.+)-checkpoint")  # The copy of a file that Jupyter has shown.


def check_output_directory(directory: DirectoryPath, *, force: bool, inputs: Sequence[Path] = ()) -> None:
    """Reject a destination where writing would lose data: an earlier result, an input or a user's file."""
    target = Path(directory).resolve()
    if Path.cwd().is_relative_to(target):
        raise InputError(f"{directory} is, or contains, the current directory. Name a new output directory.")
    existing = next(path for path in (target, *target.parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file. Name a new output directory.")
    if target.is_mount():
        raise InputError(f"{directory} is a mount point, which cannot be replaced. Name a directory inside it.")
    if not os.access(parent := existing.parent if existing == target else existing, os.W_OK):
        raise InputError(f"Cannot write in {parent}. Name a directory with write permission.")
    if existing != target or all(is_system_file(path.name) for path in target.iterdir()):
        return
    try:
        written = {RUN_RECORD_NAME, *read_run_record(target).files}
    except InputError as error:
        raise InputError(f"{directory} is not empty, and cannot be replaced: {error} Name a new directory.") from error
    if not force:
        raise InputError(
            f"{directory} holds an earlier result. Name a new directory, or replace it with --force (force=True)."
        )
    if contained := [path for path in inputs if path.resolve().is_relative_to(target)]:
        raise InputError(f"Replacing {directory} would remove the input {contained[0]}. Name a new directory.")
    if unlisted := [name for name in list_files(target) if _JUPYTER_CHECKPOINT.sub(r"\1", name) not in written]:
        raise InputError(
            f"{directory} holds files that cellchoir did not write: {format_name_list(unlisted)}. "
            "Move them, or name a new directory."
        )


@contextmanager
def open_output_directory(directory: DirectoryPath, *, force: bool) -> Iterator[Path]:
    """Yield an empty staging directory, and rename it to `directory` if the block succeeds."""
    check_output_directory(directory, force=force)
    target = Path(directory).resolve()
    with create_staging_directory(target) as staging:
        new = staging / "new"
        new.mkdir()
        if supports_locks(staging):
            yield new
        else:  # HDF5 cannot create a file that it cannot lock.
            with TemporaryDirectory() as local:
                (built := Path(local, "new")).mkdir()
                yield built
                shutil.copytree(built, new, copy_function=shutil.copyfile, dirs_exist_ok=True)
        check_output_directory(directory, force=force)  # Another run may have finished meanwhile.
        commit_directory(new, target, replace=force)
