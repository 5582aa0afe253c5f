"""The prior on X: what a cell of each type adds to each gene of a bulk, from the reference and the weights."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cellchoir.aggregation.reference import Reference
from cellchoir.deconvolution.method import Problem
from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.genes import GeneMatch, match_genes
from cellchoir.stats.mixture import PSEUDOCOUNT, estimate_gene_effects
from cellchoir.stats.profile_denoising import EffectiveCounts, denoise_profiles
from cellchoir.weights.preprocessing import is_artefact
from cellchoir.weights.result import CellWeights

_MIN_SIGNATURE = 10
# A gene's coefficient of variation between samples. Only its size against the reference's noise matters, since
# each sample scales both by phi.
_SPREAD = 0.3
_PRIOR_SAMPLE_COUNT = 4  # The weight of the typical gene's variance in each gene's own.


class VirtualCells(NamedTuple):
    """`means` and `variances` are (n_types, n_genes), in weighted counts per million."""

    genes: pd.Index
    means: np.ndarray
    variances: np.ndarray
    is_signature: np.ndarray


def build_virtual_cells(problem: Problem, weights: CellWeights) -> VirtualCells:
    """Build the prior on all usable genes that the reference and the bulk share.

    Raises
    ------
    InputError
        If too few of the weights' signature genes are among them.
    """
    reference = problem.reference
    labels = [problem.weight_labels[name] for name in reference.cell_types]
    match = match_weight_genes(problem, weights)
    is_rna = ~is_artefact(reference.genes)
    genes = reference.genes.index[is_rna & reference.measured.all(axis=0) & reference.profiles.any(axis=0)]
    genes = genes.intersection(problem.bulk.values.columns).sort_values()
    factors = weights.get_calibration_factors()["weight"][labels].to_numpy()[:, None]
    signature = weights.signature.index  # Denoised profiles gain from every ranked gene.
    if weights.cell_means is not None:
        genes = genes.intersection(match.translate(weights.cell_means).columns, sort=False)
        signature = signature[weights.signature["used"]]
    is_signature = _find_signature_genes(genes, signature, match.pairs)
    cpm, variances = _compute_profiles(reference, reference.genes.index.get_indexer(genes), is_signature, is_rna)
    means, variances = factors * cpm, factors**2 * variances
    if weights.cell_means is not None and weights.cell_variances is not None:
        # The paper's variance is that of the weights between fits. It omits the error of the profiles themselves.
        means = match.translate(weights.cell_means).loc[labels, genes].to_numpy()
        variances += match.translate(weights.cell_variances).loc[labels, genes].to_numpy()

    # The calibration samples may hold types that this reference lacks. Those keep their profiles from the calibration.
    others = match.translate(weights.profiles.mul(weights.weights["weight"], axis="index")).drop(index=labels)
    expected = weights.fractions[labels].to_numpy() @ means
    expected += weights.fractions[others.index].to_numpy() @ others.reindex(columns=genes, fill_value=0).to_numpy()
    bulk = match.translate(weights.bulk).reindex(weights.fractions.index, columns=genes)
    efficiencies, dispersions = _estimate_efficiencies(bulk.to_numpy(dtype=float), expected)
    variances = efficiencies**2 * (variances + _SPREAD**2 * dispersions * means**2)
    return VirtualCells(genes, efficiencies * means, variances, is_signature)


def match_weight_genes(problem: Problem, weights: CellWeights) -> GeneMatch:
    """Match the genes of `weights` to those of the reference."""
    names = ("the reference", "the weights")
    return match_genes(problem.reference.genes, weights.profiles.columns, maps=problem.maps, names=names)


def _find_signature_genes(genes: pd.Index, signature: pd.Index, pairs: pd.Series) -> np.ndarray:
    is_signature = np.asarray(genes.isin(pairs.reindex(signature)))
    if is_signature.sum() < max(min(_MIN_SIGNATURE, len(signature)), len(signature) / 10):
        raise InputError(
            f"Only {is_signature.sum()} of the weights' {len(signature)} signature genes "
            f"({format_name_list(signature)}) are in both the reference and the bulk ({format_name_list(genes)}). "
            "Run `cellchoir weights` on these genes."
        )
    return is_signature


def _compute_profiles(
    reference: Reference, genes: np.ndarray, is_signature: np.ndarray, is_rna: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return counts per million and their sampling variance, denoised on the signature genes."""
    counts = EffectiveCounts.from_profiles(reference.profiles, reference.profile_variances, reference.totals)
    counts = EffectiveCounts(*(part[:, genes] for part in counts))
    shares, variances = reference.profiles[:, genes], (counts.counts + 0.5) / counts.depths**2
    means, log_variances = denoise_profiles(counts, np.flatnonzero(is_signature))
    shares[:, is_signature], variances[:, is_signature] = means, means**2 * log_variances
    to_cpm = 1e6 / (reference.profiles @ is_rna + 1e-12)[:, None]
    return shares * to_cpm, variances * to_cpm**2


def _estimate_efficiencies(bulk: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's efficiency in the calibration samples, and its variance relative to the typical gene's.

    bulk, expected: (n_samples, n_genes). A gene that is NaN in `bulk` gets 1 for both.
    """
    is_known = ~np.isnan(bulk).any(axis=0)
    efficiencies, dispersions = np.ones((2, len(is_known)))
    bulk, expected = bulk[:, is_known], expected[:, is_known]
    bulk = bulk * (expected.sum(axis=1) / np.maximum(bulk.sum(axis=1), 1e-300))[:, None]
    efficiencies[is_known] = estimate_gene_effects(bulk, expected)
    expected = expected * efficiencies[is_known]
    is_expressed = expected.mean(axis=0) >= np.median(expected.mean(axis=0))
    logs, df = np.log((bulk + PSEUDOCOUNT) / (expected + PSEUDOCOUNT)), len(bulk) - 1
    squares = len(bulk) * (logs - np.median(logs[:, is_expressed], axis=1, keepdims=True)).var(axis=0)
    typical = np.median(squares[is_expressed]) / max(df, 1) + 1e-6
    dispersions[is_known] = (squares / typical + _PRIOR_SAMPLE_COUNT) / (df + _PRIOR_SAMPLE_COUNT)
    return efficiencies, dispersions
