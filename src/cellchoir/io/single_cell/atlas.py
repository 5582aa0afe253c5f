"""Open an atlas for streaming: labels are loaded, and raw counts are read in blocks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.columns import require_column
from cellchoir.identifiers.sources import derive_names_from_paths, ensure_list
from cellchoir.identifiers.text import format_label
from cellchoir.io.single_cell.cell_labels import FILE_COLUMN, match_cell_labels
from cellchoir.io.single_cell.files import (
    CellFile,
    FilePart,
    JoinedMatrix,
    concatenate_tables,
    join_files,
    read_cell_file,
)
from cellchoir.io.single_cell.matrix import Block
from cellchoir.io.single_cell.measured import MeasuredGenes
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.io.tables.sheet import FilePath
from cellchoir.progress import track_step

type AtlasSource = AnnData | FilePath | Sequence[AnnData | FilePath]

_DAMAGED_COLUMN = "is damaged or holds only zeros: the Zarr store lacks a chunk of it"
_NO_LABEL = ["", "nan", "<NA>"]  # The last two are pandas' string forms of a missing value.


@dataclass(frozen=True)
class Cells:
    """An open atlas. `var` describes the columns of the matrix named by `counts_source`.

    `label_text` has the columns that came from a table of labels, as they were spelled there. `dropped` records what
    was left out on opening: features that are not genes, and labels that match no cell.
    """

    name: str
    obs: pd.DataFrame
    var: pd.DataFrame
    counts_source: str
    matrix: JoinedMatrix
    label_text: pd.DataFrame
    dropped: list[Exclusion]
    damaged_columns: frozenset[str]
    scheduler: Any

    def get_labels(self, column: str, *, option: str) -> pd.Categorical:
        """Return a column of `obs` as text categories; blank labels count as missing."""
        if column in self.damaged_columns:
            raise InputError(f"{self.name}: obs[{column!r}] {_DAMAGED_COLUMN}. Copy or export the store again.")
        if column not in self.obs and not self.obs.columns.difference([FILE_COLUMN]).size:
            raise InputError(
                f"{self.name} has no cell labels. "
                f"Give a table of barcodes with a column {column!r} as labels (--labels)."
            )
        require_column(self.obs.columns, column, option=option, where=f"{self.name}: obs")
        values = self.obs[column]
        if column in self.label_text:  # A sample may be called 1.10 or NA.
            values = self.label_text[column].where(values.notna().to_numpy() | (option == "sample"))
        labels = pd.Categorical(values).remove_unused_categories()
        # Renaming by way of codes merges categories that differ only in type or surrounding space.
        names = pd.Index(
            [format_label(label).replace("\N{NO-BREAK SPACE}", " ").strip() for label in labels.categories.tolist()],
            dtype="str",
        )
        kept = names[~names.isin(_NO_LABEL)].unique()
        new_codes = np.append(kept.get_indexer(names), -1)
        return pd.Categorical.from_codes(new_codes[labels.codes], kept)

    def count_cells_per_row(self) -> np.ndarray:
        """Count the cells behind each row: `obs["n_cells"]` if the atlas is already aggregated, or else 1."""
        if "n_cells" not in self.obs:
            return np.ones(len(self.obs), dtype=np.int64)
        n_cells = pd.to_numeric(self.obs["n_cells"], errors="coerce").to_numpy(dtype=float, na_value=np.nan)
        if not ((n_cells >= 0) & (n_cells == np.floor(n_cells)) & np.isfinite(n_cells)).all():
            raise InputError(f"{self.name}: obs['n_cells'] must give each profile's number of cells. Fix or rename it.")
        return np.asarray(n_cells, dtype=np.int64)

    def find_measured_genes(self, cell_types: pd.Categorical) -> MeasuredGenes:
        """Mark each row's measured genes: those that its file lists and that `varm["measured"]` does not exclude."""
        patterns, indices = list[np.ndarray](), np.zeros(len(self.obs), dtype=np.intp)
        for part in self.matrix.parts:
            is_gene, indices[part.rows] = part.columns >= 0, len(patterns)
            masks = [np.ones(len(is_gene), dtype=bool)]
            if part.measured is not None and cell_types[part.rows].notna().any():
                labels = self._find_measured_labels(part, part.measured.columns, cell_types)
                indices[part.rows] += labels.codes.astype(np.intp) + 1
                masks += [part.measured[label].to_numpy() for label in labels.categories]
            patterns += [np.bincount(part.columns[is_gene & mask], minlength=len(self.var)) > 0 for mask in masks]
        return MeasuredGenes(np.array(patterns), indices)

    def get_measured_by_type(self, cell_types: pd.Categorical) -> pd.DataFrame | None:
        """Mark the genes measured in all rows of each type, as genes x types; None if all genes are in all types."""
        measured = self.find_measured_genes(cell_types).merge_rows(cell_types.codes.astype(np.intp))
        if measured.is_complete:
            return None
        table = pd.DataFrame(measured.to_dense().T, self.var.index, cell_types.categories[: len(measured.indices)])
        return table.reindex(columns=cell_types.categories, fill_value=True)

    def iterate_blocks(self, description: str, *, size: int | None = None) -> Iterator[Block]:
        """Stream the counts in blocks of about `size`, showing progress, and refuse any value that is not a count."""
        with track_step(description, total=self.matrix.n_values) as advance:
            for block in self.matrix.iterate_blocks(size):
                yield block
                advance(block.data.size)

    def _find_measured_labels(self, part: FilePart, names: pd.Index, cell_types: pd.Categorical) -> pd.Categorical:
        """Find the labels that index a file's `varm["measured"]`. They may be finer than `cell_types`."""
        for column in chain([cell_types], (self.get_labels(name, option="cell_type") for name in self.obs)):
            labels = column[part.rows].remove_unused_categories()
            if len(labels.categories) and labels.categories.isin(names).all():
                return labels
        raise InputError(
            f"{part.counts.name}: no column of obs holds the cell types of varm['measured'] "
            f"({format_name_list(names)}). Rename its columns to match."
        )


@dataclass(frozen=True, kw_only=True)
class AtlasOptions:
    """The options of the public functions that say how to read an atlas.

    Attributes
    ----------
    layer
        The matrix of raw counts: a layer, "X" or "raw", optionally after a modality, as in "rna:counts". It is
        detected by default.
    labels
        A table of barcodes whose columns are added to `obs`.
    gene_map
        Pairs of names that translate the genes of one file into those of another.
    scheduler
        A Dask scheduler's address or client, whose workers sum the cells.
    """

    layer: str | None = None
    labels: TableSource | None = None
    gene_map: MappingSource | None = None
    scheduler: Any = None

    def open(self, source: AtlasSource) -> AbstractContextManager[Cells]:
        """Open `source` with these options."""
        return open_atlas(source, self)


DEFAULT_ATLAS_OPTIONS = AtlasOptions()


@contextmanager
def open_atlas(source: AtlasSource, options: AtlasOptions = DEFAULT_ATLAS_OPTIONS) -> Iterator[Cells]:
    """Open one atlas, or several files as one, and find their raw counts. Several files get `obs["file"]`."""
    sources = [Path(item) if isinstance(item, str | os.PathLike) else item for item in ensure_list(source)]
    if not sources:
        raise InputError("The list of atlas files is empty. Give at least one.")
    paths = [item if isinstance(item, Path) else Path(f"atlas {number}") for number, item in enumerate(sources, 1)]
    if (is_duplicate := pd.Index([path.resolve() for path in paths]).duplicated()).any():
        raise InputError(
            f"{paths[is_duplicate.argmax()]} is given twice, so its cells would count twice. Give it once."
        )
    if len(sources) > 1:
        names = list(map(str, paths))
    else:
        names = [paths[0].absolute().name if isinstance(sources[0], Path) else "the atlas"]
    files = [read_cell_file(item, name=name, layer=options.layer) for item, name in zip(sources, names, strict=True)]
    matrix, var, dropped = join_files(files, read_name_maps(gene_map=options.gene_map))

    obs, label_text = _concatenate_obs(files), pd.DataFrame()
    file_of_cell = np.repeat(np.arange(len(files)), [len(file.obs) for file in files])
    if FILE_COLUMN not in obs and (len(files) > 1 or obs.columns.empty):
        obs = obs.assign(**{FILE_COLUMN: pd.Categorical.from_codes(file_of_cell, derive_names_from_paths(paths))})
    if options.labels is not None:
        parsed, label_text, unused = match_cell_labels(options.labels, obs.index, file_of_cell, paths)
        obs, dropped = obs.assign(**{name: column.array for name, column in parsed.items()}), dropped + unused
    damaged = frozenset(chain(*(file.damaged_columns for file in files))).difference(label_text.columns)
    dropped += [Exclusion("column", column, "", _DAMAGED_COLUMN, "invalid_value") for column in sorted(damaged)]
    obs = obs.drop(columns=list(damaged), errors="ignore")
    name = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
    yield Cells(name, obs, var, _describe_counts_source(files), matrix, label_text, dropped, damaged, options.scheduler)


def _concatenate_obs(files: Sequence[CellFile]) -> pd.DataFrame:
    tables = [file.obs for file in files]
    if any("n_cells" in table for table in tables):  # Profiles and single cells may be mixed.
        tables = [table if "n_cells" in table else table.assign(n_cells=1) for table in tables]
    return concatenate_tables(tables) if len(tables) > 1 else tables[0]


def _describe_counts_source(files: Sequence[CellFile]) -> str:
    by_source: dict[str, list[str]] = {}
    for file in files:
        by_source.setdefault(file.counts.source, []).append(file.counts.name)
    if len(by_source) == 1:
        return files[0].counts.source
    return " and ".join(f"{source} ({', '.join(names)})" for source, names in by_source.items())
