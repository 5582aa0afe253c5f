"""Staging directories beside a destination, and their atomic commit."""

import ctypes
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from pathlib import Path

from filelock import FileLock

from cellchoir.errors import InputError
from cellchoir.results.run_record import is_system_file

_INFIX, _LOCK, _BACKUP = ".cellchoir-", "lock", "old"
_LOCKS_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP}
_AT_FDCWD, _EXCHANGE = -100, 2


@contextmanager
def create_staging_directory(target: Path) -> Iterator[Path]:
    """Yield a hidden directory that only this run uses, and remove those of killed runs.

    It is in the target's parent, because a rename is atomic only within one file system.
    """
    prefix = f".{target.name}{_INFIX}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Not `mkdtemp`: on Windows its owner-only ACL would pass to the result.
        (staging := target.with_name(prefix + secrets.token_hex(4))).mkdir()
        try:
            with _hold_lock(staging):
                for other in set(target.parent.glob(f"{escape(prefix)}{'?' * 8}/")) - {staging}:
                    with suppress(OSError):
                        _recover_staging_directory(other, staging, target)
                yield staging
        finally:
            _restore_backup(staging, target)
            shutil.rmtree(staging, ignore_errors=True)
    except (OSError, RuntimeError) as error:
        # HDF5 reports a write that fails on closing as a RuntimeError, with the cause in its text.
        hdf5_match = re.search(r"error message = '(.+?)'", str(error))
        if not (hdf5_match or isinstance(error, OSError)):
            raise
        cause = hdf5_match[1] if hdf5_match else getattr(error, "strerror", None) or error
        raise InputError(f"Cannot write {target}: {cause}. Nothing was changed.") from error


def supports_locks(staging: Path) -> bool:
    """Return whether the file system of a staging directory can lock files. Some NFS and Lustre mounts cannot."""
    (probe := staging / "probe").mkdir()
    with _hold_lock(probe) as is_locked:
        return is_locked


def commit_directory(new: Path, target: Path, *, replace: bool) -> None:
    """Rename the staged directory `new` to `target`. Unless `replace`, this fails if `target` is not empty."""
    if replace and target.exists():
        _flush_files(new)
    if not target.exists():
        new.rename(target)
    elif not replace:
        for path in target.iterdir():
            if is_system_file(path.name):
                path.unlink()
        target.rmdir()
        new.rename(target)
    elif not _exchange_directories(new, target):
        # NFS cannot exchange. A kill between these two leaves the backup in staging until the next run.
        target.rename(new.with_name(f"{_BACKUP}-{target.name}"))
        new.rename(target)


def _flush_files(directory: Path) -> None:
    """Force all files to disk, so that a power cut cannot lose both them and the result that they replace."""
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


@contextmanager
def _hold_lock(directory: Path, *, timeout: float = -1) -> Iterator[bool]:
    """Lock `directory` and yield True, or yield False if its file system has no locks. A timeout is an OSError."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / _LOCK, timeout=timeout, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED:
                raise
            is_locked = False
        else:
            is_locked = True
        yield is_locked


def _recover_staging_directory(other: Path, staging: Path, target: Path) -> None:
    """Restore the backup in the staging directory of a killed run, and remove that directory."""
    # The system releases a lock however the process ends, so a free lock marks a dead run.
    with _hold_lock(other, timeout=0) as is_abandoned:
        _restore_backup(other, target)
    # Windows cannot rename a directory while its lock file is open. It is renamed before it is removed, so that a
    # live run that loses it fails and commits no partial result.
    if is_abandoned:
        shutil.rmtree(other.rename(staging / other.name))


def _restore_backup(staging: Path, target: Path) -> None:
    backup = staging / f"{_BACKUP}-{target.name}"
    if backup.exists() and not target.exists():
        backup.rename(target)


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically, for which Python has no call, and return whether the system supports it."""
    if os.name != "posix":
        return False
    libc, paths = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if hasattr(libc, "renameat2"):  # Linux.
        return bool(libc.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(*paths, _EXCHANGE) == 0  # macOS.
