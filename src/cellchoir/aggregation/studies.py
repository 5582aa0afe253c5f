"""Group files into studies, and align the names of the studies' genes, cell types and samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import pandas as pd

from cellchoir.aggregation.profiles import Profiles
from cellchoir.aggregation.pseudobulk import read_profiles
from cellchoir.aggregation.zero_filled import mark_zero_filled_genes
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.columns import require_column
from cellchoir.identifiers.genes import match_genes
from cellchoir.identifiers.labels import match_labels, translate_labels
from cellchoir.identifiers.maps import NO_MAPS, NameMaps
from cellchoir.identifiers.samples import make_sample_names_unique
from cellchoir.identifiers.sources import name_sources
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource
from cellchoir.io.single_cell.cell_labels import FILE_COLUMN

ONE_STUDY = "all"
NO_STUDY = "none"
STUDY = "study"


@dataclass(frozen=True)
class Studies:
    """Profiles by study. `column` is the column of `samples` that names the study, or None if there is only one."""

    profiles: dict[str, Profiles]
    column: str | None
    samples: pd.DataFrame
    dropped: pd.DataFrame
    gene_overlaps: list[str]

    @property
    def first(self) -> Profiles:
        """The first study, whose names of genes and cell types the others take."""
        return next(iter(self.profiles.values()))

    def count_cells(self) -> pd.DataFrame:
        """Count cells, as samples x cell types. A type that a study does not have is NaN there."""
        return pd.concat([profiles.count_cells() for profiles in self.profiles.values()])


def align_studies(atlases: Mapping[str, Profiles], *, study: str | None, maps: NameMaps = NO_MAPS) -> Studies:
    """Take each named atlas as a study, or split the atlases by their column `study`, and align the studies' names."""
    parts = dict(atlases)
    if study is not None:
        parts = {name: part for profiles in atlases.values() for name, part in _split_by_study(profiles, study).items()}
    if len(parts) == 1:
        parts = {ONE_STUDY: next(iter(parts.values()))}
    _check_label_map(maps, parts)
    aligned: dict[str, Profiles] = {}
    overlaps, cell_types, genes = [], list[str](), pd.DataFrame()
    for name, profiles in parts.items():
        labels = translate_labels(
            profiles.obs["cell_type"].unique(), cell_types, maps=maps, study=None if name == ONE_STUDY else name
        )
        profiles = profiles.rename_cell_types(labels)
        if aligned and not profiles.genes.index.equals(genes.index):
            match = match_genes(genes, profiles.genes, maps=maps, names=(", ".join(aligned), name))
            profiles = _rename_genes(profiles, match.pairs)
            profiles = replace(profiles, dropped=concat_exclusions(profiles.dropped, match.tabulate_warnings()))
            overlaps.append(match.summary)
        aligned[name] = profiles
        cell_types = list(dict.fromkeys([*cell_types, *labels.values()]))
        genes = collect_genes(aligned)
    column = None if len(aligned) == 1 else study or STUDY
    sample_names = make_sample_names_unique({name: profiles.samples.index for name, profiles in aligned.items()})
    aligned = {name: profiles.rename_samples(sample_names[name]) for name, profiles in aligned.items()}
    tables = [p.samples if column is None else p.samples.assign(**{column: name}) for name, p in aligned.items()]
    dropped = concat_exclusions(*(profiles.dropped for profiles in aligned.values())).drop_duplicates()
    return Studies(aligned, column, _concatenate_annotations(tables), dropped, overlaps)


def collect_genes(studies: Mapping[str, Profiles]) -> pd.DataFrame:
    """List each gene of any study once, with each annotation from the first study that has it."""
    genes = _concatenate_annotations([profiles.genes for profiles in studies.values()])
    is_first = ~genes.index.duplicated()
    if is_first.all() or genes.columns.empty:
        return genes[is_first]
    return genes.groupby(level=0, sort=False).first()


def _check_label_map(maps: NameMaps, studies: Mapping[str, Profiles]) -> None:
    """Refuse a map that fits no study. One is enough, since the others may have the shared labels already."""
    mappings = {name: maps.get_label_map(None if name == ONE_STUDY else name) for name in studies}
    labels = {name: profiles.obs["cell_type"].unique().tolist() for name, profiles in studies.items()}
    if any(mappings.values()) and not any(match_labels(mappings[name], labels[name]) for name in studies):
        keys, found = (dict.fromkeys(chain(*lists.values())) for lists in (mappings, labels))
        raise InputError(
            f"The label map ({format_name_list(keys)}) names none of the cell types ({format_name_list(found)}). "
            "Put the atlas's labels in its first column."
        )


def _split_by_study(profiles: Profiles, column: str) -> dict[str, Profiles]:
    require_column(profiles.samples.columns, column, option="study", where="The table of samples")
    labels = profiles.samples[column]
    if labels.isna().any():
        raise InputError(
            f"Column {column!r} has no study for {format_name_list(labels.index[labels.isna()])}. Give each one."
        )
    profiles = mark_zero_filled_genes(profiles, source_column=column)
    row_studies = profiles.obs["sample"].map(labels.astype("str")).to_numpy()
    return {name: profiles.select_rows(row_studies == name) for name in sorted(set(row_studies))}


def _rename_genes(profiles: Profiles, pairs: pd.Series) -> Profiles:
    names = profiles.genes.index.map(lambda gene: pairs.get(gene, gene))
    reason = "several ids stand for it, so they were summed"
    summed = tabulate_exclusions("gene", names[names.duplicated()].unique(), reason, "duplicate")
    return replace(profiles.rename_genes(names), dropped=concat_exclusions(profiles.dropped, summed))


def _concatenate_annotations(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Join tables whose columns differ. A column that is not numbers in all of them becomes categories."""
    if len(tables) == 1:
        return tables[0]
    table = pd.concat(tables)
    text = [name for name, dtype in table.dtypes.items() if dtype.kind == "O" and dtype != "category"]
    return table.astype(dict.fromkeys(text, "str")).astype(dict.fromkeys(text, "category"))


def read_cohorts(
    sources: Sequence[AtlasSource],
    options: AtlasOptions,
    *,
    sample: str,
    cell_type: str,
    study: str | None,
    min_samples: int,
) -> dict[str, Profiles]:
    """Sum each cohort of `sources` separately. Files that are parts of one atlas give one cohort, named ""."""
    files = _group_study_files(sources, options, (sample, cell_type), study, min_samples)
    cohorts = {
        name: read_profiles(source, options, sample=sample, cell_type=cell_type) for name, source in files.items()
    }
    if study != FILE_COLUMN:
        return cohorts
    return {
        name: profiles
        if study in profiles.samples
        else replace(profiles, samples=profiles.samples.assign(**{study: name}))
        for name, profiles in cohorts.items()
    }


def _group_study_files(
    sources: Sequence[AtlasSource], options: AtlasOptions, columns: tuple[str, str], study: str | None, min_samples: int
) -> dict[str, Any]:
    """Name the atlases to be summed separately, from their labels alone. Parts of one atlas come as one list."""
    (sample, cell_type), single_atlas = columns, {"": sources}
    if len(sources) < 2 or study == NO_STUDY or options.labels is not None:  # A table of labels describes one atlas.
        return single_atlas
    samples, cell_types, studies = [], [], []
    for source in sources:
        with options.open(source) as cells:
            samples.append(
                cells.get_labels(sample, option="sample").categories if sample in cells.obs else pd.Index([])
            )
            cell_types.append(cells.get_labels(cell_type, option="cell_type").categories)
            column = study or STUDY
            studies.append(cells.get_labels(column, option="study").categories if column in cells.obs else pd.Index([]))

    are_named = all(len(names) for names in studies) and _are_disjoint(studies)
    is_too_small = [study is None and len(names) < min_samples for names in samples]
    if all(is_too_small) or (any(is_too_small) and (are_named or _are_disjoint(samples))):
        return single_atlas
    is_split_by_type = _are_disjoint(cell_types) and not _are_disjoint(samples)
    if study == FILE_COLUMN and not any(map(len, studies)):
        return name_sources(sources, "study")
    if is_split_by_type if study is None else not are_named:
        return single_atlas
    if are_named and all(len(names) == 1 for names in studies):
        return {names[0]: source for names, source in zip(studies, sources, strict=True)}
    named = name_sources(sources, "study")
    all_samples = samples[0].append(samples[1:])
    if not are_named and len(shared := all_samples[all_samples.duplicated()].unique()):
        raise InputError(
            f"Several of the files ({format_name_list(named)}) hold cells of the same {len(shared):,} sample names "
            f"({format_name_list(shared)}). If those are the same samples, as in lanes or runs, set study to 'none' "
            "(--study none) to sum them. If each file is a separate study, set it to 'file' (--study file)."
        )
    return named


def _are_disjoint(labels: list[pd.Index]) -> bool:
    return bool(labels[0].append(labels[1:]).is_unique)
