"""What is removed before any view is built: zero-filled genes, and what the user's filters exclude."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from cellchoir.aggregation.profiles import Profiles
from cellchoir.aggregation.studies import ONE_STUDY, Studies, collect_genes
from cellchoir.aggregation.zero_filled import mark_zero_filled_genes
from cellchoir.design.columns import get_sample_column, to_categorical
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.genes import get_gene_symbols
from cellchoir.identifiers.labels import match_labels
from cellchoir.io.tables.sheet import open_sheet
from cellchoir.views.options import ViewOptions

_FILE_NAME = re.compile(r".*\.(txt|tsv|csv|list|xlsx?|gz)", re.IGNORECASE)


@dataclass(frozen=True)
class FilteredStudies(Studies):
    """Studies after the filters. `excluded` holds, by study, the profiles of the excluded cell types."""

    excluded: dict[str, Profiles]


def apply_filters(studies: Studies, options: ViewOptions) -> FilteredStudies:
    """Mark zero-filled genes, apply `subset`, `exclude_cell_type` and `exclude_genes`, and record it. Idempotent."""
    if isinstance(studies, FilteredStudies):
        return studies
    is_selected, outside_subset = select_samples(studies.samples, options.subset_values, studies.dropped)
    cell_types = _match_cell_types(studies, options.excluded_cell_types)
    genes = _match_genes(collect_genes(studies.profiles), options.gene_patterns)
    profiles, excluded, zero_filled = {}, {}, []
    for name, part in studies.profiles.items():
        # The metadata helps to tell a joined source from a condition.
        samples = studies.samples.loc[part.samples.index]
        part = mark_zero_filled_genes(replace(part, samples=samples, dropped=concat_exclusions()))
        zero_filled.append(part.dropped)
        part = part.select_genes(~part.genes.index.isin(genes)) if len(genes) else part
        in_subset = part.obs["sample"].isin(studies.samples.index[is_selected]).to_numpy()
        is_excluded = part.obs["cell_type"].isin(cell_types).to_numpy()
        if (is_kept := in_subset & ~is_excluded).any():
            profiles[name] = part if is_kept.all() else part.select_rows(is_kept)
        if (in_subset & is_excluded).any():
            excluded[name] = part.select_rows(in_subset & is_excluded)
    if not profiles:
        raise InputError("exclude_cell_type (--exclude-cell-type) leaves no cell type. Exclude fewer.")
    has_profile = studies.samples.index.isin([sample for part in profiles.values() for sample in part.samples.index])
    emptied = studies.samples.index[is_selected & ~has_profile]
    dropped = concat_exclusions(
        studies.dropped,
        *zero_filled,
        outside_subset,
        tabulate_exclusions("cell type", cell_types, "excluded by exclude_cell_type", "excluded_by_user"),
        tabulate_exclusions("sample", emptied, "has only excluded cell types", "excluded_by_user"),
        tabulate_exclusions("gene", genes, "excluded by exclude_genes", "excluded_by_user"),
    )
    column = studies.column if len(profiles) > 1 else None
    if column is None:
        (name,) = profiles
        profiles, excluded = {ONE_STUDY: profiles[name]}, {ONE_STUDY: excluded[name]} if name in excluded else {}
    return FilteredStudies(profiles, column, studies.samples[has_profile], dropped, studies.gene_overlaps, excluded)


def select_samples(
    samples: pd.DataFrame, subset: Mapping[str, Iterable[str]], dropped: pd.DataFrame, *, strict: bool = True
) -> tuple[np.ndarray, pd.DataFrame]:
    """Mark the samples that have one of the listed values in every column of `subset`, and record the others.

    With `strict`, a value that no sample has is an error.
    """
    is_selected, records = np.ones(len(samples), dtype=bool), []
    for name, values in subset.items():
        column = to_categorical(get_sample_column(samples, name, option="subset", dropped=dropped))
        matches = match_labels(column.cat.categories, values)
        if strict and (unknown := [value for value in values if value not in matches]):
            raise InputError(
                f"subset (--subset): no sample has {format_name_list(unknown)} in column {name!r}. "
                f"Its values are {format_name_list(column.cat.categories, 10)}."
            )
        is_outside = is_selected & ~column.isin(matches.values()).to_numpy()
        reason = f"outside the subset {name}={','.join(values)}"
        records.append(tabulate_exclusions("sample", samples.index[is_outside], reason, "excluded_by_user"))
        is_selected &= ~is_outside
    if not is_selected.any():
        conditions = " and ".join(f"{name}={','.join(values)}" for name, values in subset.items())
        raise InputError(f"No sample is in the subset {conditions}. Change subset (--subset), or set it to 'none'.")
    return is_selected, concat_exclusions(*records)


def _match_cell_types(studies: Studies, names: list[str]) -> list[str]:
    known = list(dict.fromkeys(label for part in studies.profiles.values() for label in part.obs["cell_type"].unique()))
    matches = match_labels(known, names)
    if unknown := [name for name in names if name not in matches]:
        raise InputError(
            f"exclude_cell_type (--exclude-cell-type): there is no cell type {format_name_list(unknown)}. "
            f"The cell types are {format_name_list(known, 20)}."
        )
    return list(matches.values())


def _match_genes(genes: pd.DataFrame, sources: list[str]) -> pd.Index:
    """Return the ids of the genes whose id or symbol is listed in one of the files, or matches one of the patterns."""
    if not sources:
        return genes.index[:0]
    names = [pd.Series(labels, dtype=object) for labels in (genes.index.astype("str"), get_gene_symbols(genes))]
    known_names, listed, is_excluded = {*names[0], *names[1]}, set[str](), np.zeros(len(genes), dtype=bool)
    for source in sources:
        if _FILE_NAME.fullmatch(source) or Path(source).is_file():
            rows = open_sheet(Path(source), delimiter="\t").iterate_rows()
            listed |= {name.strip(' "') for _, fields in rows for field in fields for name in re.split("[,;]", field)}
        elif source in known_names:  # As a pattern, CD4 would also match CD44.
            listed.add(source)
        else:
            try:
                pattern = re.compile(source)
            except re.error as error:
                raise InputError(f"exclude_genes: {source!r} is neither a file nor a valid regex ({error}).") from None
            is_excluded |= np.any([[pattern.search(name) is not None for name in labels] for labels in names], axis=0)
    is_excluded |= np.any([labels.isin(listed) for labels in names], axis=0)
    if not is_excluded.any() or is_excluded.all():
        raise InputError(
            f"exclude_genes (--exclude-genes) is {format_name_list(sources)}, which matches "
            f"{'every' if is_excluded.all() else 'no'} gene of the atlas ({format_name_list(names[1])}). "
            "Give a file of gene names, or a case-sensitive regular expression such as '^MT-'."
        )
    return genes.index[is_excluded]
