"""The base classes of results: settings, exclusions, tables, saving and loading."""

import html
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from textwrap import indent
from typing import Any, ClassVar, Self

import h5py
import pandas as pd

from cellchoir.errors import InputError
from cellchoir.exclusions import concat_exclusions
from cellchoir.io.tables.writer import write_table
from cellchoir.results.directory import open_output_directory
from cellchoir.results.format1 import add_exclusion_codes
from cellchoir.results.run_record import (
    DirectoryPath,
    read_run_record,
    verify_stores,
    wrap_load_errors,
    write_run_record,
)
from cellchoir.results.store import open_hdf5, read_format_version, read_store, write_store


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result:
    """A result of cellchoir.

    Subclasses add fields of the types that `write_store` accepts. All fields go into one HDF5 file, from which
    `cc.load` restores them; the tables beside it are for people and other programs.

    Attributes
    ----------
    dropped
        Everything that was excluded: `kind`, `name`, `view`, `reason` and `code`.
    settings
        Every setting that shaped the result, including those chosen from the data.
    """

    KIND: ClassVar[str]
    STORE: ClassVar[str] = "result.h5"

    dropped: pd.DataFrame = field(default_factory=concat_exclusions)
    settings: dict[str, Any] = field(default_factory=dict)

    def findings(self) -> list[str]:
        """Summarize the result in a few sentences."""
        return []

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes, by file name without `.tsv`, with their labels as columns."""
        return {"dropped": self.dropped}

    def save(self, folder: DirectoryPath, *, force: bool = False) -> None:
        """Write the result to a new directory, which `cc.load` opens. `force` replaces an earlier result."""
        with open_output_directory(folder, force=force) as directory:
            self.write_files(directory)
            write_run_record(directory, kind=self.KIND, settings=self.settings)

    @classmethod
    def open(cls, source: Self | DirectoryPath) -> Self:
        """Return a result of this class unchanged, or open its directory."""
        if isinstance(source, cls):
            return source
        hint = f"Give the directory that `cellchoir {cls.KIND}` wrote, or its result."
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"A {type(source).__name__} is not a {cls.__name__}. {hint}")
        if not Path(source).exists():
            raise InputError(f"{source} does not exist. {hint}")
        record = read_run_record(source)
        if record.kind != cls.KIND:
            raise InputError(f"{source} holds a result of kind {record.kind!r}. {hint}")
        verify_stores(source, record)
        with wrap_load_errors(source):
            return cls.read_files(Path(source))

    def write_files(self, folder: Path) -> None:
        """Write the store and the tables into an existing directory."""
        with h5py.File(folder / self.STORE, "a") as file:
            write_store(file, self._get_stored_fields())
        for name, table in self.tables().items():
            write_table(table, folder / f"{name}.tsv")

    @classmethod
    def read_files(cls, folder: Path) -> Self:
        """Read what `write_files` wrote, in this format or an earlier one."""
        with open_hdf5(folder / cls.STORE) as file:
            stored = cls._read_fields(file)
            return cls(**(cls._upgrade_format1(stored) if read_format_version(file) == 1 else stored))

    def _get_stored_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def _read_fields(cls, file: h5py.File) -> dict[str, Any]:
        return dict(read_store(file))

    @classmethod
    def _upgrade_format1(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Convert the fields of a format 1 store. Fields that were added later take their defaults."""
        return fields | {"dropped": add_exclusion_codes(fields["dropped"])}

    def _repr_html_(self) -> str:
        """Show the findings and the first table in a notebook."""
        name, first = next(iter(self.tables().items()))
        findings = "".join(f"<li>{html.escape(sentence)}</li>" for sentence in self.findings())
        table = first.to_html(max_rows=8, max_cols=12, index=False, float_format="{:.3g}".format)
        return f"<b>{type(self).__name__}</b><ul>{findings}</ul><i>{name}</i>{table}"

    def __repr__(self) -> str:
        present = [field.name for field in fields(self) if getattr(self, field.name) is not None]
        return f"{type(self).__name__}\n" + indent("\n".join([*self.findings(), f"Has: {', '.join(present)}"]), "  ")


class TableResult(Result):
    """A result that saves each of its DataFrame and Series fields as a table of the same name."""

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes."""
        tables = {}
        for name, value in self._get_stored_fields().items():
            if isinstance(value, pd.DataFrame | pd.Series) and name != "dropped":
                table = value.to_frame(name) if isinstance(value, pd.Series) else value
                is_unlabelled = table.index.names == [None] and table.index.dtype.kind == "i"
                tables[name] = table.reset_index(drop=is_unlabelled, allow_duplicates=True)
        return tables | super().tables()
