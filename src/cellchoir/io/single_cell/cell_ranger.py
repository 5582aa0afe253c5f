"""Cell Ranger's output: its .h5 files, and its directories of a Matrix Market file, genes and barcodes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from cellchoir.errors import InputError
from cellchoir.io.single_cell.frames import Frame
from cellchoir.io.single_cell.matrix import Block, CountMatrix
from cellchoir.io.single_cell.modality import Modality

MATRIX_FILE = re.compile(r"(.*?)(matrix)?\.mtx(\.gz)?")
_CHUNK_ENTRIES = 1 << 21


def open_h5_modalities(file: h5py.File) -> dict[str, Modality]:
    """Return the one matrix of Cell Ranger 3 and later, or the matrix of each genome of earlier releases."""
    groups = {key: group for key, group in file.items() if isinstance(group, h5py.Group) and "barcodes" in group}
    return {key if len(groups) > 1 else "": _open_h5_modality(group) for key, group in groups.items()}


def _open_h5_modality(group: h5py.Group) -> Modality:
    def read_text(key: str) -> np.ndarray:
        return np.asarray(group[key].asstr("utf-8")[:])

    def read_var(_: str) -> pd.DataFrame:
        if "features" not in group:
            return pd.DataFrame({"gene_ids": read_text("genes")}, read_text("gene_names"))
        columns = {"gene_ids": read_text("features/id"), "feature_types": read_text("features/feature_type")}
        return pd.DataFrame(columns, read_text("features/name"))

    # A genes x cells CSC matrix is a cells x genes CSR matrix.
    n_genes, n_cells = map(int, group["shape"])
    matrix = CountMatrix((n_cells, n_genes), group["data"], group["indices"], group["indptr"])
    return Modality({"X": matrix}, lambda: Frame(pd.DataFrame(index=read_text("barcodes"))), read_var)


def open_matrix_market(path: Path) -> Modality:
    """Open `matrix.mtx` and the lists beside it. All three may be gzipped and may share a prefix, as on GEO."""
    from scipy.io import mminfo

    prefix = MATRIX_FILE.sub(r"\1", path.name, count=1)

    def read_list(*kinds: str) -> pd.DataFrame:
        names = [f"{prefix}{kind}.tsv{suffix}" for kind in kinds for suffix in ("", ".gz")]
        found = next(filter(Path.is_file, map(path.with_name, names)), None)
        if found is None:
            raise InputError(f"{path} has no {names[0]} or {names[1]} beside it. Put that file in the same directory.")
        table = pd.read_csv(found, sep="\t", header=None, dtype="str", keep_default_na=False)
        if table.shape[1] == 1 and table[0].str.contains("[,;]").all():  # Saved again by a spreadsheet.
            table = table[0].str.split("[,;]", regex=True, expand=True)
        return table.apply(lambda column: column.str.strip())

    def read_var(_: str) -> pd.DataFrame:
        table = read_list("features", "genes")
        if table.shape[1] == 1:
            return pd.DataFrame(index=table[0].rename(None))
        return table.iloc[:, :3].set_index(1).rename_axis(None).rename(columns={0: "gene_ids", 2: "feature_types"})

    n_genes, n_cells, n_values, *kind = mminfo(path)
    if kind not in (["coordinate", "integer", "general"], ["coordinate", "real", "general"]):
        raise InputError(f"{path} is a Matrix Market file of kind {' '.join(kind)!r}. Save it as a sparse matrix.")
    matrix = MarketMatrix(path, (n_cells, n_genes), n_values)
    return Modality({"X": matrix}, lambda: Frame(pd.DataFrame(index=read_list("barcodes")[0].rename(None))), read_var)


@dataclass
class MarketMatrix:
    """A `Matrix` in a text file of gene, cell and count. These may come in any order, so it yields columns."""

    path: Path
    shape: tuple[int, int]
    n_values: int
    by_row: bool = False

    def sample_values(self) -> np.ndarray:
        """Read the first values."""
        return next(self._read_entries(20_000))[:, 2]

    def split_lines(self, n_values: int) -> list[range]:
        """Return one range, because a text file has no random access."""
        return [range(self.shape[1])]

    def iterate_blocks(self, size: int | None, lines: range | None = None) -> Iterator[Block]:
        """Yield a part of every column at a time."""
        n_read = 0
        for entries in self._read_entries(_CHUNK_ENTRIES):
            genes, cells = entries[:, :2].T.astype(np.int64) - 1
            partial_matrix = sparse.csc_array((entries[:, 2], (cells, genes)), shape=self.shape)
            n_read += len(entries)
            yield Block(
                partial_matrix.data, partial_matrix.indices, partial_matrix.indptr.astype(np.int64), 0, by_row=False
            )
        if n_read != self.n_values:
            raise OSError(f"it has {n_read:,} values, and its header says {self.n_values:,}")

    def _read_entries(self, size: int) -> Iterator[np.ndarray]:
        # The line of matrix dimensions is parsed as the header.
        with pd.read_csv(self.path, sep=r"\s+", comment="%", dtype=float, chunksize=size) as chunks:
            for chunk in chunks:
                if chunk.iloc[:, :2].isna().any(axis=None):
                    raise OSError("a line is incomplete")
                yield chunk.to_numpy()
