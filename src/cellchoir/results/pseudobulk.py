"""Pseudobulk profiles as an AnnData that can be saved as a result directory."""

from pathlib import Path
from typing import Any, Self

from anndata import AnnData
from anndata.io import read_elem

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
from cellchoir.results.store import open_hdf5


class Pseudobulk(AnnData):
    """An AnnData of summed counts, with `save`. Its `uns` holds `settings` and `dropped`."""

    KIND = "pseudobulk"
    STORE = "pseudobulk.h5ad"

    def save(self, folder: DirectoryPath, *, force: bool = False) -> None:
        """Write the profiles to a new directory, which `cc.load` opens. `force` replaces an earlier result."""
        with open_output_directory(folder, force=force) as directory:
            self.write_files(directory)
            write_run_record(directory, kind=self.KIND, settings=self.uns["settings"])

    @classmethod
    def open(cls, directory: DirectoryPath) -> Self:
        """Open a directory that `save` wrote."""
        verify_stores(directory, read_run_record(directory))
        with wrap_load_errors(directory), open_hdf5(Path(directory, cls.STORE)) as file:
            profiles = cls(read_elem(file))
            profiles.uns["dropped"] = add_exclusion_codes(profiles.uns["dropped"])
        return profiles

    def write_files(self, directory: Path) -> None:
        """Write `pseudobulk.h5ad` and `dropped.tsv` into an existing directory."""
        # Only the 0.14 layout can hold a column named like T/NK, and only the 0.13 layout opens in older software.
        frames: list[Any] = [self.obs, self.var, *self.varm.values()]
        has_slash = any("/" in str(name) for frame in frames for name in getattr(frame, "columns", ()))
        self.write_h5ad(directory / self.STORE, compat="0.14" if has_slash else "0.13")
        write_table(self.uns["dropped"], directory / "dropped.tsv")

    def write_zarr(self, *args: Any, **options: Any) -> None:
        """Write a Zarr store, as `AnnData.write_zarr` does."""
        AnnData(self).write_zarr(*args, **options)  # anndata selects its Zarr writer by the exact class.
