"""An atlas's samples as bulk of known composition, and references without their donors."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from cellchoir.aggregation.pseudobulk import sum_profiles
from cellchoir.deconvolution.method import Problem
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion, concat_exclusions
from cellchoir.io.single_cell.atlas import Cells


class Fold(NamedTuple):
    """A problem whose reference may be used on `samples`."""

    problem: Problem
    samples: pd.Index


def sum_samples(atlas: Cells, *, sample: str, cell_type: str) -> tuple[AnnData, pd.DataFrame, pd.DataFrame]:
    """Sum each sample's labelled cells. Return samples x genes, the cell counts by type, and the exclusions."""
    profiles = sum_profiles(atlas, sample=sample, cell_type=cell_type)
    cell_counts = profiles.count_cells()
    sample_indices = cell_counts.index.get_indexer(profiles.obs["sample"])
    is_measured = np.all([profiles.get_measured_genes(name) for name in cell_counts], axis=0)
    counts = np.zeros((len(cell_counts), is_measured.sum()))
    for rows in profiles.obs.groupby("cell_type").indices.values():
        counts[sample_indices[rows]] += profiles.get_counts(rows, is_measured)
    reason = "not measured in all the atlas's types"
    dropped = [Exclusion("gene", gene, "", reason, "not_measured") for gene in profiles.genes.index[~is_measured]]
    return (
        AnnData(counts, cell_counts[[]], profiles.genes[is_measured]),
        cell_counts,
        concat_exclusions(profiles.dropped, dropped),
    )


def get_sample_donors(atlas: Cells, reference: Cells, *, sample: str, donor: str | None) -> pd.Series:
    """Name each sample's donor: as the atlas says, or else as the reference says, or else after the sample."""
    names = atlas.get_labels(sample, option="sample").categories
    donors = pd.Series(np.nan, names, dtype="str")
    for cells in (atlas, reference):
        if donor is not None and donor in cells.obs and sample in cells.obs:
            pairs = pd.Series(cells.get_labels(donor, option="donor"), cells.get_labels(sample, option="sample"))
            found = pairs[pairs.index.isin(donors.index[donors.isna()])].dropna().groupby(level=0)
            if pooled := [name for name, n_donors in found.nunique().items() if n_donors > 1]:
                raise InputError(
                    f"{cells.name}: {format_name_list(pooled)} in {sample!r} hold several donors of {donor!r}, so "
                    "none can be held out. Set sample to a column with one donor in each sample."
                )
            donors = donors.fillna(pd.Series(found.first().to_dict(), dtype="str"))
    return donors.fillna(names.to_series())


def assign_folds(donors: pd.Series, known: pd.Series, n_folds: int, rng: np.random.Generator) -> pd.Series:
    """Assign the samples' donors that are `known` to the reference to random folds, and return each donor's fold."""
    shared = rng.permutation(np.array(sorted(set(donors) & set(known)), dtype=object))
    if len(shared) and known.nunique() == 1:
        raise InputError(
            f"The reference's only donor, {shared[0]!r}, is to be scored too, so holding it out leaves nothing. "
            "Give a reference with other donors."
        )
    return pd.Series(np.arange(len(shared)) % n_folds, pd.Index(shared, dtype="str"))


def iterate_folds(problem: Problem, donors: pd.Series, folds: pd.Series) -> Iterator[Fold]:
    """Yield each fold's samples with the reference of all other donors, as a subset of the full reference.

    donors: by sample. folds: by donor, for those that the reference has.
    """
    whole, sample_folds = problem.reference, donors.map(folds)
    if sample_folds.isna().any():
        yield Fold(problem, donors.index[sample_folds.isna()])
    if folds.empty:
        return
    group_folds = whole.groups["donor"].map(folds).fillna(-1).to_numpy(dtype=int)
    for fold, reference in enumerate(whole.hold_out_folds(group_folds)):
        yield Fold(replace(problem, reference=reference), donors.index[sample_folds == fold])
