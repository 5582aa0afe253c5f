"""New data under the model's names for views and features, before any normalisation."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from mudata import MuData

from cellchoir.aggregation.profiles import Profiles
from cellchoir.aggregation.zero_filled import mark_zero_filled_genes
from cellchoir.design.metadata import read_table_by_sample
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion, concat_exclusions, tabulate_exclusions
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.genes import match_genes
from cellchoir.identifiers.labels import match_labels, translate_labels
from cellchoir.identifiers.maps import NameMaps
from cellchoir.identifiers.samples import make_sample_names_unique
from cellchoir.identifiers.sources import derive_names_from_paths
from cellchoir.io.single_cell.atlas import AtlasSource
from cellchoir.io.single_cell.cell_labels import FILE_COLUMN
from cellchoir.io.tables.samples import TableSource
from cellchoir.views.filters import select_samples
from cellchoir.views.kinds import COMPOSITION, VIEW_KINDS, parse_view_name
from cellchoir.views.view_set import Views, ViewSet

# A gene was off in a profile that had no count where this share of its usual rate gives that many.
_MIN_RELATIVE_RATE, _MIN_EXPECTED_COUNT = 0.25, 3


@dataclass(frozen=True)
class NewSamples:
    """Samples to project.

    Attributes
    ----------
    samples, sources
        The sample-level columns, and the name of the cohort of files that each sample came from.
    notes
        How the genes were matched.
    values
        By view, samples x features on the scale of the model's input, with NaN for missing values.
    profiles, cells
        From an atlas: each cohort's counts with its usable rows by cell type, and samples x cell types cell counts.
    library_sizes
        From a MuData of `build_views`: samples x views.
    """

    samples: pd.DataFrame
    sources: pd.Series
    dropped: pd.DataFrame
    notes: list[str]
    values: dict[str, pd.DataFrame] = field(default_factory=dict)
    profiles: list[tuple[Profiles, dict[str, np.ndarray]]] = field(default_factory=list)
    cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    library_sizes: pd.DataFrame = field(default_factory=pd.DataFrame)

    def read_counts(self, view: str, genes: pd.Index) -> pd.DataFrame | None:
        """Return one cell type's counts of `genes`, with NaN if not measured; None if no cohort has the type."""
        tables = [_read_count_table(part, rows[view], genes) for part, rows in self.profiles if view in rows]
        return pd.concat(tables) if tables else None


def match_cohorts(
    model: FactorModel, cohorts: dict[str, Profiles], atlases: Sequence[AtlasSource], min_cells: int, maps: NameMaps
) -> NewSamples:
    """Give the samples of `cohorts`, which were read from `atlases`, the model's cell types and genes."""
    original_names = {
        _get_cohort_name(model, atlases, name, part.samples.index): name for name, part in cohorts.items()
    }
    cohorts, expected_rates = (
        {name: cohorts[original] for name, original in original_names.items()},
        _get_expected_rates(model),
    )
    sample_names = make_sample_names_unique({name: part.samples.index for name, part in cohorts.items()})
    known_types, notes, profiles = list(model.preparation["cell_counts"]), [], []
    dropped: list[pd.DataFrame | list[Exclusion]] = []
    for name, part in cohorts.items():
        study = name if name in model.centres else None
        labels = translate_labels(part.obs["cell_type"].unique(), known_types, maps=maps, study=study)
        match = match_genes(model.preparation["genes"], part.genes, maps=maps, names=("the model's atlas", name))
        genes = pd.Index(match.pairs.reindex(part.genes.index).fillna(""))
        part = part.rename_samples(sample_names[name]).rename_cell_types(labels).rename_genes(genes)
        if FILE_COLUMN in part.samples and (part.samples[FILE_COLUMN] == original_names[name]).all():
            part = replace(part, samples=part.samples.assign(**{FILE_COLUMN: name}))
        cohorts[name] = part = mark_zero_filled_genes(part, expected_rates)
        rows_by_type, small_profiles = part.select_rows_by_type(min_cells)
        unknown = [label for label, view in labels.items() if view not in model.cell_types]
        dropped += [part.dropped, tabulate_exclusions("cell type", unknown, "has no view in the model", "unmatched")]
        dropped += [match.dropped, [record for record in small_profiles if record.view in model.cell_types]]
        profiles.append((part, rows_by_type))
        notes.append(match.summary)
    cells = pd.concat([part.count_cells() for part in cohorts.values()])
    if cells.columns.intersection(known_types).empty:
        raise _build_no_match_error(cells.columns, model)
    return NewSamples(
        samples=pd.concat([part.samples for part in cohorts.values()]),
        sources=pd.concat([pd.Series(name, part.samples.index) for name, part in cohorts.items()]),
        dropped=concat_exclusions(*dropped),
        notes=list(dict.fromkeys(notes)),
        profiles=profiles,
        cells=cells.reindex(columns=known_types).fillna(0),
    )


def match_views(model: FactorModel, views: Views, maps: NameMaps) -> NewSamples:
    """Take values that were prepared as the model's were."""
    if not isinstance(views, MuData):
        views = {name: table for name, table in views.items() if not _is_empty(table)}
    data = ViewSet.from_views(views)
    query, reference = (source.preparation.get("normalisation") for source in (data, model))
    if query is not None and reference is not None and not query.equals(reference.reindex(query.index)):
        raise InputError(
            "These views were built with genes and a normalisation of their own. Give the atlas or its pseudobulk "
            "profiles instead, so that the model's normalisation is applied."
        )
    names = match_labels(model.view_kinds, data.values, maps=maps)
    if not names:
        raise _build_no_match_error(data.values, model)
    if len(set(names.values())) < len(names):
        raise InputError("label_map merges views, but only counts can be summed. Give each view a name of its own.")
    values, notes = {view: data.values[name] for name, view in names.items()}, []
    unmatched = [name for name in data.values if name not in names]
    dropped = concat_exclusions(data.dropped, tabulate_exclusions("view", unmatched, "not in the model", "unmatched"))
    if expression := [name for name in model.cell_types if name in values]:
        genes = pd.Index(np.concatenate([values[name].columns for name in expression])).unique()
        match = match_genes(model.genes, genes, maps=maps, names=("the model", "the new views"))
        values |= {name: match.translate(values[name], summed=False) for name in expression}
        notes.append(match.summary)
    new = NewSamples(data.samples, pd.Series("new", data.samples.index), dropped, notes, values)
    if (profiles := data.preparation.get("profiles")) is None:
        return new
    cells, sizes = (profiles[key].unstack("view").rename(columns=names) for key in ("n_cells", "library_size"))
    return replace(new, cells=cells, library_sizes=sizes)


def add_table_views(model: FactorModel, new: NewSamples, tables: Mapping[str, TableSource]) -> NewSamples:
    """Add the user's tables, each through the transform of its kind."""
    values, dropped = dict(new.values), [new.dropped]
    table_views = [name for name in model.view_kinds if name not in (*model.cell_types, COMPOSITION)]
    for name, source in ((parse_view_name(text)[0], source) for text, source in tables.items()):
        if name not in table_views:
            raise InputError(f"The model has no table view {name!r}. Its tables are {format_name_list(table_views)}.")
        table, unmatched_samples = read_table_by_sample(source, new.samples.index, role=f"View {name!r}")
        features = match_labels(model.views[name].columns, table.columns)
        if not features or _is_empty(table[list(features)]):
            raise InputError(
                f"View {name!r} ({format_name_list(table.columns)}) has no values for the model's features "
                f"({format_name_list(model.views[name].columns)}). Name its columns as in the fit."
            )
        matched = ViewSet.from_views({name: table[list(features)].rename(columns=features)}).values[name]
        values[name] = VIEW_KINDS[model.view_kinds[name]].transform(matched)
        unmatched_features = table.columns.drop(list(features))
        dropped.append(tabulate_exclusions("sample", unmatched_samples, "not in the atlas", "unmatched", view=name))
        dropped.append(tabulate_exclusions("feature", unmatched_features, "not in the model", "unmatched", view=name))
    return replace(new, values=values, dropped=concat_exclusions(*dropped))


def apply_subset(new: NewSamples, subset: dict[str, list[str]], *, strict: bool) -> NewSamples:
    """Keep the samples in `subset`. Without `strict`, a column that the new data lacks is skipped with a note."""
    absent = [name for name in subset if name not in (*new.samples, "sample") and not strict]
    subset = {name: values for name, values in subset.items() if name not in absent}
    is_selected, records = select_samples(new.samples, subset, new.dropped, strict=strict)
    notes = [f"The new data has no column {name!r}, so the model's subset on it was not applied." for name in absent]
    if len(records):
        notes.append(f"{len(records)} samples are outside the subset; set subset (--subset) to 'none' to score them.")
    new = replace(new, samples=new.samples[is_selected], sources=new.sources[is_selected])
    return replace(new, dropped=concat_exclusions(new.dropped, records), notes=new.notes + notes)


def _get_expected_rates(model: FactorModel) -> pd.DataFrame:
    """Return each gene's usual share of a cell type's counts; NaN if it was off in a fitted profile."""
    rates = {}
    for view in model.cell_types:
        reference, values = model.preparation["tmm_reference"].loc[view], model.views[view]
        rates[view] = (reference / reference.sum()).min(axis="columns")
        sizes = model.preparation["profiles"].loc[view, "library_size"][values.index].to_numpy()[:, None]
        prior = model.preparation["normalisation"].loc[view, "prior_cpm"].max()
        expected = _MIN_RELATIVE_RATE * sizes * rates[view][values.columns].to_numpy()
        is_off = (expected > _MIN_EXPECTED_COUNT) & (values.to_numpy() < np.log(prior + 1e6 / sizes))
        rates[view][values.columns[is_off.any(axis=0)]] = np.nan
    return pd.DataFrame(rates)


def _read_count_table(profiles: Profiles, rows: np.ndarray, genes: pd.Index) -> pd.DataFrame:
    indices = profiles.genes.index.get_indexer(genes)
    counts = profiles.get_counts(rows, indices).astype(np.float32)
    counts[:, indices < 0] = np.nan
    if (is_measured := profiles.get_measured_mask(rows)) is not None:
        counts[~is_measured[:, indices]] = np.nan
    return pd.DataFrame(counts, profiles.obs["sample"].iloc[rows], genes, copy=False)


def _build_no_match_error(labels: Iterable[str], model: FactorModel) -> InputError:
    return InputError(
        f"None of the new cell types or views ({format_name_list(labels)}) is in the model "
        f"({format_name_list(model.view_kinds)}). Set cell_type (--cell-type) to the right column, or give a table "
        "from the new labels to the model's as label_map (--label-map)."
    )


def _get_cohort_name(model: FactorModel, atlases: Sequence[AtlasSource], name: str, samples: pd.Index) -> str:
    if not name and isinstance(atlases[0], str | os.PathLike):
        return derive_names_from_paths([atlases[0]])[0]
    # The fit numbers in-memory atlases. Only shared samples show that an equal number is the same study.
    name = name or "study1"
    fitted = model.studies.index[model.studies == name].str.removeprefix(f"{name}:")
    return name if samples.isin(fitted).any() else re.sub(r"^study(?=\d+$)", "atlas", name)


def _is_empty(table: object) -> bool:
    return isinstance(table, pd.DataFrame) and bool(table.isna().all(axis=None))
