"""Results as AnnData and MuData."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING, ClassVar

import pandas as pd
from anndata import AnnData

from cellchoir.results.base import Result

if TYPE_CHECKING:
    from mudata import MuData


class ConvertibleResult(Result):
    """A result whose field `MATRIX` is a table of numbers with a row per sample."""

    MATRIX: ClassVar[str] = "scores"

    def to_anndata(self) -> AnnData:
        """Return the main table as `X`, and the sample-level columns as `obs`.

        Other tables with the same rows and columns become layers, and those with the same rows go into `obsm`.
        """
        tables = self._get_sample_tables()
        main = tables.pop(self.MATRIX)
        obs = tables.pop("samples", main[[]])
        layers = {name: table.to_numpy() for name, table in tables.items() if table.columns.equals(main.columns)}
        obsm = {name: table for name, table in tables.items() if name not in layers}
        return AnnData(main.to_numpy(), obs, pd.DataFrame(index=main.columns), layers=layers, obsm=obsm).copy()

    def to_mudata(self) -> MuData:
        """Return each table of numbers that has a row per sample as a modality."""
        from mudata import MuData

        tables = self._get_sample_tables()
        obs = tables.pop("samples", tables[self.MATRIX][[]])
        modalities = {
            name: AnnData(table.to_numpy(copy=True), table[[]], pd.DataFrame(index=table.columns))
            for name, table in tables.items()
            if all(dtype.kind == "f" for dtype in table.dtypes) and table.columns.nlevels == 1
        }
        with ignore_duplicate_feature_warnings():
            return MuData(modalities, obs=obs.copy())

    def _get_sample_tables(self) -> dict[str, pd.DataFrame]:
        rows = getattr(self, self.MATRIX).index
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: v for name, v in values.items() if isinstance(v, pd.DataFrame) and v.index.equals(rows)}


@contextmanager
def ignore_duplicate_feature_warnings() -> Iterator[None]:
    """Silence MuData's warning about duplicate names: a gene is a feature of each cell type that expresses it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Duplicated )?var_names")
        yield
