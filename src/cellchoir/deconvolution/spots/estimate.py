"""Cell-type proportions of a slide's spots, from a single-cell reference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from cellchoir.aggregation.reference import Reference
from cellchoir.deconvolution.content import Content, estimate_reference_content
from cellchoir.deconvolution.profiles import TypeProfiles, build_type_profiles
from cellchoir.deconvolution.spots.model import (
    ReferenceProfiles,
    Settings,
    compute_smoothing_priors,
    denoise_profiles,
    fit_pooled_counts,
    fit_slide_model,
)
from cellchoir.deconvolution.spots.solver import Components, solve_spots
from cellchoir.errors import InputError
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.genes import match_genes, merge_gene_annotations
from cellchoir.identifiers.maps import NameMaps
from cellchoir.stats.neighbours import average_nearest_spots
from cellchoir.stats.spot_scores import CountBlocks, merge_columns

_TRAINING_ENTRY_COUNT, _MIN_TRAINING_SPOTS, _MAX_TRAINING_SPOTS = 1_000_000, 400, 20_000
_NEIGHBOUR_COUNT = 8
_DEFAULT_SETTINGS = Settings()
_CONTENT_VARIANCE = 0.5  # Of the log RNA content, between the cell types of a tissue.


class AlignedReference(NamedTuple):
    """A reference on the usable genes of one gene list."""

    cell_types: pd.Index
    profiles: ReferenceProfiles
    bulk_profiles: TypeProfiles  # On the same genes, for the pooled spots.
    content: Content
    gene_indices: np.ndarray  # For each gene of the list: its row in `profiles`, or -1.
    summary: str
    dropped: list[Exclusion]


class SpotProportions(NamedTuple):
    """Spots x cell types, NaN for a spot without counts. `independent` does not use the neighbours."""

    estimates: np.ndarray
    independent: np.ndarray


def align_reference(reference: Reference, genes: pd.DataFrame, *, maps: NameMaps, name: str) -> AlignedReference:
    """Match the reference to the `genes` of the slide `name`, and filter them as for bulk samples."""
    match = match_genes(reference.genes, genes, maps=maps, names=("the reference", repr(name)))
    annotated = replace(reference, genes=merge_gene_annotations(reference.genes, genes, match))
    usable = build_type_profiles(annotated, pd.Index(match.pairs.unique()))
    indices = reference.genes.index.get_indexer(usable.genes)
    rates, variances = reference.profiles[:, indices].T, reference.profile_variances[:, indices].T
    return AlignedReference(
        reference.cell_types.rename(None),
        denoise_profiles(rates, variances, reference.totals),
        usable,
        estimate_reference_content(reference),
        match.get_indices(genes.index, usable.genes),
        match.summary,
        usable.dropped,
    )


def deconvolve_spots(
    counts: CountBlocks,
    positions: np.ndarray,
    reference: AlignedReference,
    *,
    smoothing: bool,
    name: str,
    settings: Settings = _DEFAULT_SETTINGS,
) -> SpotProportions:
    """Fit the slide's shared parameters on a subset of its spots, and then every spot's proportions."""
    depths = np.concatenate([block @ (reference.gene_indices >= 0).astype(np.float32) for block in counts])
    if not depths.any():
        raise InputError(f"Slide {name!r} has no counts in the genes that it shares with the reference.")
    training = _select_training_spots(counts, depths, positions)
    training = merge_columns(training, reference.gene_indices, len(reference.profiles.rates))
    # A gene without counts may be outside the slide's probe set, so its zeros are no evidence.
    detected = np.flatnonzero(training.sum(axis=0))
    rates, log_variances = (values[detected] for values in reference.profiles)
    training, bulk = training[:, detected], reference.bulk_profiles
    shares = fit_pooled_counts(training.sum(axis=0, dtype=float), bulk.cpm[:, detected], bulk.noise[:, detected])
    model = fit_slide_model(training, ReferenceProfiles(rates / rates.sum(axis=0), log_variances), shares, settings)
    components = model.components._replace(gene_indices=pd.Index(detected).get_indexer(reference.gene_indices))

    # Content is as uncertain on another platform as the genes' levels are, so its log is shrunk accordingly.
    content = reference.content.values ** (_CONTENT_VARIANCE / (_CONTENT_VARIANCE + model.platform_variance))
    cells_per_count = components.profiles.sum(axis=0) / rates.sum(axis=0) / content

    def convert_to_proportions(theta: np.ndarray) -> np.ndarray:
        cells = theta * cells_per_count
        return np.asarray(cells / np.where(depths > 0, cells.sum(axis=1), np.nan)[:, None])

    theta = _solve_blocks(counts, components, model.priors, model.priors / model.priors.sum())
    independent, has_counts = convert_to_proportions(theta), depths > 0
    if smoothing and has_counts.sum() > _NEIGHBOUR_COUNT:
        neighbour_means = average_nearest_spots(theta[has_counts], positions[has_counts], _NEIGHBOUR_COUNT)
        if (spot_priors := compute_smoothing_priors(theta[has_counts], neighbour_means, model.priors)) is not None:
            priors = np.ones_like(theta)
            priors[has_counts] = spot_priors
            return SpotProportions(
                convert_to_proportions(_solve_blocks(counts, components, priors, theta)), independent
            )
    return SpotProportions(independent, independent)


def _select_training_spots(counts: CountBlocks, depths: np.ndarray, positions: np.ndarray) -> sparse.csr_array:
    """Return the counts of non-empty spots that are evenly spaced in depth, whatever the order of the rows."""
    order = np.lexsort((*positions.T, depths))[np.count_nonzero(depths == 0) :]
    size = _TRAINING_ENTRY_COUNT * len(order) // sum(block.nnz for block in counts)
    size = min(np.clip(size, _MIN_TRAINING_SPOTS, _MAX_TRAINING_SPOTS), len(order))
    rows = order[np.linspace(0, len(order) - 1, size).round().astype(int)]
    is_selected = np.isin(np.arange(len(depths)), rows)
    selected = [block[mask] for block, mask in zip(counts, _split_rows(is_selected, counts), strict=True)]
    return sparse.vstack(selected, format="csr")[np.argsort(np.argsort(rows))]


def _solve_blocks(counts: CountBlocks, components: Components, priors: np.ndarray, start: np.ndarray) -> np.ndarray:
    shape = sum(block.shape[0] for block in counts), components.profiles.shape[1]
    parts = (_split_rows(np.broadcast_to(values, shape), counts) for values in (priors, start))
    return np.vstack([solve_spots(block, components, *own)[0] for block, *own in zip(counts, *parts, strict=True)])


def _split_rows(values: np.ndarray, counts: CountBlocks) -> Sequence[np.ndarray]:
    return np.split(values, np.cumsum([block.shape[0] for block in counts])[:-1])
