"""From cells to one profile of summed counts per sample and cell type."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellchoir.aggregation.export import convert_to_anndata
from cellchoir.aggregation.profiles import Profiles
from cellchoir.aggregation.split_samples import check_split_samples
from cellchoir.aggregation.summation import BlockCallback, sum_by_group
from cellchoir.design.metadata import extract_sample_columns
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion, concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.labels import translate_labels
from cellchoir.identifiers.maps import NO_MAPS, NameMaps
from cellchoir.io.single_cell.atlas import DEFAULT_ATLAS_OPTIONS, AtlasOptions, AtlasSource, Cells
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import document_parameters, select_options
from cellchoir.results.format1 import add_exclusion_codes
from cellchoir.results.pseudobulk import Pseudobulk

MAX_SAMPLES = 20_000
MAX_CELL_TYPES = 1_000
MAX_SUMS = 20_000_000_000  # Profiles x genes.


@document_parameters
def pseudobulk(
    atlas: AtlasSource,
    *,
    sample: str,
    cell_type: str,
    layer: str | None = None,
    labels: TableSource | None = None,
    gene_map: MappingSource | None = None,
    label_map: MappingSource | None = None,
    scheduler: Any = None,
) -> Pseudobulk:
    """Sum raw counts by sample and cell type, without loading the atlas.

    Parameters
    ----------
    atlas
        An AnnData or MuData; the path of an .h5ad or .h5mu file, a Zarr store, or Cell Ranger's .h5 file or matrix
        folder; or a list of those that make one atlas. Its rows may be pseudobulk profiles with a column of cell
        counts, such as `n_cells`, which is summed with them.
    sample, cell_type
        Columns of `obs`. Cells that lack either label are left out and counted.
    gene_map, label_map
        Pairs of names that translate the genes of one file into another's, and that rename or merge cell types.
    scheduler
        A Dask scheduler's address or a `distributed.Client`, whose workers see the files at the same paths.

    Returns
    -------
    One row of exact counts for each sample and cell type that has cells. `X` is dense, or CSR if it has more than 125
    million entries. `obs` has `sample`, `cell_type`, `n_cells`
    and every column that is constant within samples. `uns["settings"]["counts_source"]` says which matrix was summed,
    and `uns["dropped"]` what was left out. Genes that share a name are summed. Where files list different genes,
    `varm["measured"]` (genes x cell types) is False for a gene that a file with that type lacks.

    Raises
    ------
    InputError
        If a column is missing, the file is damaged, no matrix holds raw counts, or files that share a sample's name
        contradict each other on what it is.

    Examples
    --------
    >>> obs = pd.DataFrame({"patient": ["a", "a", "b"], "type": "T/NK"}, index=["x", "y", "z"])
    >>> pseudobulk(AnnData(np.array([[1, 0], [2, 5], [4, 4]]), obs), sample="patient", cell_type="type").X.tolist()
    [[3, 5], [4, 4]]
    """
    with select_options(AtlasOptions, locals()).open(atlas) as cells:
        return convert_to_anndata(
            sum_profiles(cells, sample=sample, cell_type=cell_type, maps=read_name_maps(label_map=label_map))
        )


def read_profiles(
    source: AtlasSource, options: AtlasOptions = DEFAULT_ATLAS_OPTIONS, *, sample: str, cell_type: str
) -> Profiles:
    """Open an atlas and sum it by the columns `sample` and `cell_type`."""
    with options.open(source) as cells:
        return sum_profiles(cells, sample=sample, cell_type=cell_type)


def load_profiles(source: AtlasSource) -> Profiles:
    """Read a user's profiles. They are summed again, which checks that they are still counts."""
    profiles = read_profiles(source, sample="sample", cell_type="cell_type")
    stored = source.uns if isinstance(source, AnnData) else {}
    if not (isinstance(stored.get("dropped"), pd.DataFrame) and "counts_source" in stored.get("settings", {})):
        return profiles
    column = stored["settings"]["cell_type"]
    dropped = concat_exclusions(add_exclusion_codes(stored["dropped"]), profiles.dropped.query("name != @column"))
    samples = profiles.samples.drop(columns=column, errors="ignore")
    return replace(profiles, samples=samples, dropped=dropped, settings=dict(stored["settings"]))


def sum_profiles(
    cells: Cells, *, sample: str, cell_type: str, maps: NameMaps = NO_MAPS, on_block: BlockCallback | None = None
) -> Profiles:
    """Sum an open atlas by the columns `sample` and `cell_type`. `on_block` is called with each block read."""
    samples, cell_types = read_profile_labels(cells, sample=sample, cell_type=cell_type)
    if maps.has_label_map:
        cell_types = pd.Categorical(
            cell_types.map(translate_labels(cell_types.categories, (), maps=maps), na_action="ignore")
        )
    groups, obs = group_rows(cells, {"sample": samples, "cell_type": cell_types})
    measured = cells.find_measured_genes(cell_types).merge_rows(groups)
    check_split_samples(cells, samples, groups, cell_type=cell_type)
    if cells.scheduler is None or on_block is not None:
        counts = sum_by_group(cells, groups, len(obs), on_block=on_block)
    else:
        from cellchoir.aggregation.distributed import sum_on_cluster

        counts = sum_on_cluster(cells, groups, len(obs))
    metadata, varying = extract_sample_columns(cells.obs.drop(columns="n_cells", errors="ignore"), samples)
    varying = [name for name in varying if name != cell_type]
    dropped = concat_exclusions(
        cells.dropped,
        record_unlabelled_cells(cells, {("sample", sample): samples, ("cell type", cell_type): cell_types}),
        tabulate_exclusions("column", varying, "varies within a sample", "varies_within_sample"),
        record_duplicate_genes(cells),
    )
    obs = obs.astype({"sample": "str", "cell_type": "str"})
    metadata = metadata.loc[obs["sample"].unique()].drop(columns=[sample, cell_type], errors="ignore")
    metadata = metadata.rename(columns={name: f"{name}_original" for name in ("sample", "cell_type")})
    if sample not in obs:
        metadata.insert(0, sample, pd.Categorical(metadata.index, metadata.index))
    settings = {"sample": sample, "cell_type": cell_type, "counts_source": cells.counts_source}
    profiles = Profiles(counts, obs, cells.var, measured, metadata.rename_axis("sample"), dropped, settings)
    return profiles.rename_genes(cells.var.index.astype("str"))


def read_profile_labels(cells: Cells, *, sample: str, cell_type: str) -> tuple[pd.Categorical, pd.Categorical]:
    """Read each row's sample and cell type, and reject columns with too many distinct values."""
    samples, cell_types = cells.get_labels(sample, option="sample"), cells.get_labels(cell_type, option="cell_type")
    if sample == cell_type:
        raise InputError(f"sample and cell_type are both {sample!r}. Name the column of each.")
    n_cells = cells.count_cells_per_row().sum()
    for option, column, labels, limit in (
        ("sample", sample, samples, MAX_SAMPLES),
        ("cell_type", cell_type, cell_types, MAX_CELL_TYPES),
    ):
        examples = format_name_list(labels.categories, 3)
        found = f"{cells.name}: column {column!r} has {len(labels.categories):,} values ({examples})"
        meaning = option.replace("_", " ")
        if len(labels.categories) > max(n_cells / 2, 20):
            raise InputError(
                f"{found} for {n_cells:,} cells, so it names single cells, as a barcode does. "
                f"Set {option} to the column that names each cell's {meaning}."
            )
        if len(labels.categories) > limit:
            raise InputError(f"{found}, and the limit is {limit:,} {meaning}s. Set {option} to a coarser column.")
    return samples, cell_types


def group_rows(cells: Cells, labels: dict[str, pd.Categorical]) -> tuple[np.ndarray, pd.DataFrame]:
    """Return each row's group (-1 if it lacks a label), and each group's labels and `n_cells`."""
    grouped = pd.DataFrame(labels | {"n_cells": cells.count_cells_per_row()}).groupby(list(labels))
    table = grouped["n_cells"].sum().reset_index()
    if table.empty:
        raise InputError(f"{cells.name}: no cell has a label for each of {', '.join(labels)}. Check those columns.")
    if len(table) * len(cells.var) > MAX_SUMS:
        raise InputError(
            f"{cells.name}: {len(table):,} profiles of {len(cells.var):,} genes pass the limit of {MAX_SUMS:,} sums. "
            "Use coarser cell types, or fewer samples."
        )
    for name in labels:
        table[name] = table[name].cat.remove_unused_categories()
    return grouped.ngroup().fillna(-1).to_numpy(dtype=np.int64), table


def record_unlabelled_cells(cells: Cells, labels: dict[tuple[str, str], pd.Categorical]) -> list[Exclusion]:
    """Record the cells that lack a label, and the labels that have no other cells. Keys are (kind, column)."""
    dropped, is_complete = [], np.ones(len(cells.obs), dtype=bool)
    for (_, column), values in labels.items():
        if (is_missing := is_complete & values.isna()).any():
            cell_count = cells.count_cells_per_row()[is_missing].sum()
            dropped.append(Exclusion("cells", f"{cell_count} cells", "", f"no label in {column!r}", "unlabelled"))
            is_complete &= ~is_missing
    for (kind, column), values in labels.items():
        reason = f"none of its cells has a label in {format_name_list(name for _, name in labels if name != column)}"
        lost = values.categories.difference(values[is_complete].unique())
        dropped += [Exclusion(kind, name, "", reason, "unlabelled") for name in lost]
    return dropped


def record_duplicate_genes(cells: Cells) -> list[Exclusion]:
    """Record the gene names that several columns of the atlas share."""
    names = cells.var.index[cells.var.index.duplicated()].unique().astype("str")
    return [
        Exclusion("gene", name, "", "its name is repeated, so its columns were summed", "duplicate") for name in names
    ]
