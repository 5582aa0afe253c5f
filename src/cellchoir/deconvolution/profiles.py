"""The genes that are informative about composition, and the reference's profiles on them."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from cellchoir.aggregation.reference import Reference
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.genes import match_gene_pattern
from cellchoir.stats.marker_selection import rank_markers
from cellchoir.weights.preprocessing import GeneRule, filter_genes, is_artefact

_PROTOCOL_GENE = re.compile(
    r"mt[-:].*|COX[123]|ND[1-6]L?|ATP[68]|CYTB|m?rp[ls]\d+[a-z]?\d?|rplp\d|rpsa|malat1|neat1", re.IGNORECASE
)
_MIN_GENES = 10
MARKER_COUNT, _MAX_MARKER_COUNT = 90, 180
_PRIOR_COUNTS = 0.25  # What a gene's mean over the types is worth in each type's estimate.


@dataclass(frozen=True, eq=False)
class TypeProfiles:
    """The reference on the usable genes."""

    genes: pd.Index
    cpm: np.ndarray  # (n_types, n_genes): per million of these genes' counts, denoised.
    noise: np.ndarray  # (n_types, n_genes): the variance of the log of `cpm`.
    coverage: np.ndarray  # (n_types,): the share of each type's counts that these genes have.
    dropped: list[Exclusion]

    @cached_property
    def _marker_ranks(self) -> np.ndarray:
        return rank_markers(self.cpm, self.noise, _MAX_MARKER_COUNT)

    def select_markers(self, marker_count: int) -> np.ndarray:
        """Return the indices of the `marker_count` best genes of each contrast between types."""
        return np.flatnonzero(self._marker_ranks < marker_count)


def build_type_profiles(reference: Reference, shared: pd.Index) -> TypeProfiles:
    """Leave out the genes whose level the protocol sets and those that the reference lacks, and denoise the rest."""
    indices = reference.genes.index.get_indexer(shared)
    genes = reference.genes.iloc[indices]
    is_protocol_dependent = match_gene_pattern(genes, _PROTOCOL_GENE) | is_artefact(genes)
    rules: list[GeneRule] = [
        (~reference.measured[:, indices].all(axis=0), "not measured in every reference cell type", "not_measured"),
        (~reference.profiles[:, indices].any(axis=0), "has no counts in the reference", "no_counts"),
        (is_protocol_dependent, "set by the protocol (mitochondrial, ribosomal or the like)", "artefact"),
    ]
    is_usable, dropped = filter_genes(shared, rules)
    indices = indices[is_usable]
    if len(indices) < _MIN_GENES:
        raise InputError(
            f"Only {len(indices)} of the {len(shared):,} shared genes ({format_name_list(shared)}) are usable "
            f"(expressed in the reference, not mitochondrial or ribosomal); at least {_MIN_GENES} are needed."
        )
    shares = reference.profiles[:, indices]
    coverage = shares.sum(axis=1)
    if not coverage.all():
        raise InputError(
            f"The cells of {format_name_list(reference.cell_types[coverage == 0])} express none of the genes that "
            "the bulk shares with the reference. Give more genes, or remove these cells."
        )
    to_cpm = 1e6 / coverage[:, None]
    cpm, noise = shrink_profiles(
        shares * to_cpm, reference.profile_variances[:, indices] * to_cpm**2, reference.totals * coverage
    )
    return TypeProfiles(shared[is_usable], cpm, noise, coverage, dropped)


def shrink_profiles(cpm: np.ndarray, variances: np.ndarray, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shrink each type's profile towards the mean of all, and return it with the variance of its log.

    A value with variance v is worth cpm^2 / v Poisson counts, which meet a gamma prior. Unshrunk, a zero among a few
    cells would pass for proof that a type lacks the gene.
    cpm, variances: (n_types, n_genes), with no gene zero throughout. depths: (n_types,), counts behind each profile.
    """
    exposure = np.divide(cpm, variances, out=np.tile(depths[:, None] / 1e6, cpm.shape[1]), where=cpm > 0)
    counts = cpm * exposure + _PRIOR_COUNTS
    return counts / (exposure + _PRIOR_COUNTS / cpm.mean(axis=0)), 1 / (counts + 0.5)
