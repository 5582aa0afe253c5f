"""`run.json`: the kind, format version, provenance and checksums of a result directory."""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cellchoir.errors import InputError
from cellchoir.results.store import FORMAT_VERSION, encode_json

type DirectoryPath = str | os.PathLike[str]

RUN_RECORD_NAME = "run.json"
_STORE_SUFFIXES = (".h5", ".h5ad", ".h5mu")
_PACKAGES_BY_MODULE = {"sklearn": "scikit-learn"} | {
    name: name for name in ("anndata", "h5py", "mici", "mudata", "numba", "numpy", "pandas", "scipy", "tensorly")
}


@dataclass(frozen=True)
class RunRecord:
    """The entries of `run.json` that code reads. `checksums` maps each store to its SHA-256; format 1 has none."""

    kind: str
    format_version: int
    settings: dict[str, Any]
    files: list[str]
    checksums: dict[str, str]


def write_run_record(
    directory: Path,
    *,
    kind: str,
    settings: Mapping[str, Any],
    inputs: Sequence[Path] = (),
    timings: Mapping[str, float] | None = None,
) -> None:
    """Write `run.json`. Call this last: it lists the directory's files, which are all that `force` may remove."""
    versions = {name: version(name) for module, name in _PACKAGES_BY_MODULE.items() if module in sys.modules}
    files = list_files(directory)
    record = {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "versions": {"cellchoir": version("cellchoir"), "python": platform.python_version(), **versions},
        "settings": settings,
        "inputs": [{"name": path.name, "bytes": _measure_size(path)} for path in inputs],
        "timings": timings or {},
        "files": files,
        "checksums": {name: _compute_checksum(directory / name) for name in files if _is_store(name)},
    }
    (directory / RUN_RECORD_NAME).write_text(encode_json(record, indent=2) + "\n", encoding="utf-8")


def read_run_record(directory: DirectoryPath) -> RunRecord:
    """Read `run.json`, rejecting one that is absent, damaged or of a newer format."""
    try:
        record = json.loads(Path(directory, RUN_RECORD_NAME).read_bytes())
        release, is_newer = record["versions"]["cellchoir"], record["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{directory} has no readable {RUN_RECORD_NAME} from cellchoir, so it is not a result directory."
        ) from error
    if is_newer:
        raise InputError(
            f"{directory} was written by cellchoir {release} in format {record['format_version']}, "
            f"and this release reads up to format {FORMAT_VERSION}. Upgrade cellchoir."
        )
    if record["format_version"] == 1:
        record["checksums"] = {}
    expected_types = {"kind": str, "format_version": int, "settings": dict, "files": list, "checksums": dict}
    with wrap_load_errors(directory):
        for key, expected_type in expected_types.items():
            if not isinstance(record.get(key), expected_type):
                raise TypeError(f"{RUN_RECORD_NAME} has no valid {key!r}")
    return RunRecord(**{key: record[key] for key in expected_types})


def verify_stores(directory: DirectoryPath, record: RunRecord) -> None:
    """Reject a directory in which a store is absent or has changed. The tables are not checked: users may edit them."""
    with wrap_load_errors(directory):
        for name in filter(_is_store, map(str, record.files)):
            Path(directory, name).stat()  # An optional store must not pass for one that was never written.
            if record.format_version > 1 and _compute_checksum(Path(directory, name)) != record.checksums.get(name):
                raise ValueError(f"the SHA-256 checksum of {name} differs from that in {RUN_RECORD_NAME}")


@contextmanager
def wrap_load_errors(directory: DirectoryPath) -> Iterator[None]:
    """Convert a failure to read a result's files into an `InputError`."""
    try:
        yield
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{directory} is incomplete or damaged ({error}). Copy it again, whole.") from error


def list_files(directory: Path) -> list[str]:
    """List the relative paths of the files below a directory, except system files."""
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(directory).as_posix() for path in paths if not is_system_file(path.name))


def is_system_file(name: str) -> bool:
    """Return whether a file manager creates files of this name, which hold none of the user's data."""
    return name.startswith("._") or name.casefold() in {".ds_store", ".directory", "desktop.ini", "thumbs.db"}


def _is_store(name: str) -> bool:
    return name.endswith(_STORE_SUFFIXES) and "/" not in name


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _measure_size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
