"""Checks that apply to every method: whether the reference fits each sample, and which types are collinear."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellchoir.deconvolution.normalization import NormalizedBulk, match_quantiles, normalize_bulk
from cellchoir.deconvolution.profiles import MARKER_COUNT, TypeProfiles
from cellchoir.io.tables.alignment import AlignedBulk
from cellchoir.stats.correlation import compute_correlation
from cellchoir.stats.threads import map_in_threads

_PSEUDOCOUNT = 5.0  # Per million, or two reads if that is more.
_MIN_FOLD, _MIN_Z_SCORE = 2.0, 3.0
_UNIFORM_QUANTILE, _SPECIFIC_GENE_COUNT, _LISTED_GENE_COUNT = 0.3, 100, 3
_SCATTER_SHARE, _LEVEL_WEIGHT = 0.8, 0.05
MAX_MISFIT, MAX_UNEXPLAINED, _MIN_CORRELATION = 0.85, 0.7, 0.2
MIN_SEPARATING_GENES = 10
_MIN_COLLINEAR_COSINE = 0.5
_STATE_MARKER_COUNT = 20


class SampleAssessment(NamedTuple):
    """How the reference fits each sample. All arrays have a row per sample."""

    correlation: np.ndarray  # Of the logs of all genes with those of the fitted mixture.
    misfit: np.ndarray  # The scatter of the markers' log residuals beyond that of uniform genes, and their dilution.
    unexplained: np.ndarray  # A low estimate of the share of RNA that is of no reference type.
    excess_genes: np.ndarray  # (n_samples, 3): the genes with the most RNA beyond the mixture, or -1.

    @property
    def is_flagged(self) -> np.ndarray:
        """Whether the reference does not fit."""
        is_uncorrelated = self.correlation < _MIN_CORRELATION
        return np.asarray((self.misfit > MAX_MISFIT) | (self.unexplained > MAX_UNEXPLAINED) | is_uncorrelated)


def assess_samples(bulk: NormalizedBulk, shares: np.ndarray, profiles: TypeProfiles) -> SampleAssessment:
    """Compare each sample with its mixture `shares` @ `profiles.cpm`.

    Genes that all types express alike measure the platform's scatter and the sample's total RNA. Foreign RNA adds to
    them, dilutes the specific genes of the reference's types, and disturbs the pattern of the markers.
    """
    cpm, markers = profiles.cpm, profiles.select_markers(MARKER_COUNT)
    ranges, is_expressed = (
        np.ptp(np.log(cpm + 2 * _PSEUDOCOUNT), axis=0),
        cpm.mean(axis=0) >= np.median(cpm.mean(axis=0)),
    )
    uniform = np.flatnonzero(is_expressed & (ranges <= np.quantile(ranges[is_expressed], _UNIFORM_QUANTILE)))
    lowest, specific_count = cpm.min(axis=0), min(_SPECIFIC_GENE_COUNT, len(markers) // 4 + 1)

    def assess_sample(row: int) -> tuple[float, float, float, np.ndarray]:
        observed, expected = bulk.values[row], shares[row] @ cpm
        if not observed.any() or not expected.all():
            return 0.0, 0.0, 1.0, np.full(_LISTED_GENE_COUNT, -1)
        if bulk.is_microarray[row]:
            observed = match_quantiles(observed, observed, expected)
        # In a sample so shallow that the median is zero, the totals must do.
        scale = np.median(observed[uniform] / expected[uniform]) or observed.sum() / expected.sum()
        observed, pseudocount = observed / scale, max(_PSEUDOCOUNT, 2 * bulk.read_sizes[row] / scale)
        logs, expected_logs = np.log(observed + pseudocount), np.log(expected + pseudocount)
        residuals = logs - expected_logs
        spread = residuals[uniform].std()
        specificity = expected_logs - np.log(lowest + pseudocount)
        level = np.median(residuals[np.argpartition(specificity, -specific_count)[-specific_count:]])
        misfit = np.sqrt(max(residuals[markers].var() - _SCATTER_SHARE * spread**2, 0)) - _LEVEL_WEIGHT * min(level, 0)
        # Foreign RNA only adds, so the genes that fall short show the usual scatter.
        threshold = max(np.log(_MIN_FOLD), -_MIN_Z_SCORE * np.quantile(residuals[is_expressed], 0.16))
        outliers = np.flatnonzero(residuals > threshold)
        excess = (observed - expected)[outliers]
        explained = (1 - excess.sum() / observed.sum()) * np.exp(min(level + spread, 0))
        leading = np.append(outliers[np.argsort(-excess)], [-1] * _LISTED_GENE_COUNT)[:_LISTED_GENE_COUNT]
        return float(compute_correlation(logs, expected_logs)), misfit, 1 - explained, leading

    return SampleAssessment(*map(np.array, zip(*map_in_threads(assess_sample, range(len(shares))), strict=True)))


def compute_sample_diagnostics(bulk: AlignedBulk, rna_fractions: pd.DataFrame, profiles: TypeProfiles) -> pd.DataFrame:
    """Tabulate `assess_samples`, with `shared_rna`: each sample's share of RNA on genes that the reference has."""
    values, shares = bulk.values.loc[rna_fractions.index], rna_fractions.to_numpy() * profiles.coverage
    normalized = normalize_bulk(values[profiles.genes].to_numpy(), profiles.cpm)
    fits = assess_samples(normalized, shares / shares.sum(axis=1, keepdims=True), profiles)
    genes = profiles.genes.tolist()
    columns = {
        "flagged": fits.is_flagged,
        "misfit": fits.misfit,
        "correlation": fits.correlation,
        "unexplained": fits.unexplained,
        "unexplained_genes": [", ".join(genes[index] for index in row if index >= 0) for row in fits.excess_genes],
        "shared_rna": values.sum(axis="columns") / bulk.totals[values.index],
    }
    return pd.DataFrame(columns, rna_fractions.index)


def compute_marker_residuals(bulk: AlignedBulk, rna_fractions: pd.DataFrame, profiles: TypeProfiles) -> np.ndarray:
    """Return samples x types x each type's most specific genes: the log of the bulk over the fitted mixture."""
    shares = rna_fractions.to_numpy() * profiles.coverage
    shares /= shares.sum(axis=1, keepdims=True)
    contributions = shares.mean(axis=0)[:, None] * profiles.cpm
    specificity = contributions / (contributions.sum(axis=0) + _PSEUDOCOUNT)
    own_genes = np.argsort(-specificity, axis=1, kind="stable")[:, :_STATE_MARKER_COUNT]
    normalized = normalize_bulk(bulk.values.loc[rna_fractions.index, profiles.genes].to_numpy(), profiles.cpm)
    values = normalized.get_linear_values(own_genes.ravel(), shares, profiles.cpm)
    pseudocounts = np.maximum(_PSEUDOCOUNT, 2 * normalized.read_sizes)[:, None]
    # Each gene is put on the cohort's scale first, so that the pseudocount acts alike on both sides.
    expected = shares @ profiles.cpm[:, own_genes.ravel()]
    residuals = np.log(
        (values + pseudocounts) / (expected * values.mean(axis=0) / (expected.mean(axis=0) + 1e-9) + pseudocounts)
    )
    return np.asarray(residuals.reshape(len(shares), *own_genes.shape))


def compare_type_pairs(profiles: TypeProfiles, cell_types: pd.Index) -> pd.DataFrame:
    """Count, for each pair of types, the genes that differ twofold and by over four standard errors; fewest first."""
    logs = np.log(profiles.cpm + 2 * _PSEUDOCOUNT)
    noise = profiles.noise * (profiles.cpm / (profiles.cpm + 2 * _PSEUDOCOUNT)) ** 2
    rows = []
    for a, b in combinations(range(len(cell_types)), 2):
        is_separating = (logs[a] - logs[b]) ** 2 > np.maximum(np.log(_MIN_FOLD) ** 2, 16 * (noise[a] + noise[b]))
        rows.append((cell_types[a], cell_types[b], np.count_nonzero(is_separating)))
    table = pd.DataFrame(rows, columns=["cell_type", "other", "n_separating_genes"])
    table = table.astype({"cell_type": "str", "other": "str", "n_separating_genes": int})
    table["too_alike"] = table["n_separating_genes"] < MIN_SEPARATING_GENES
    return table.sort_values("n_separating_genes", kind="stable", ignore_index=True)


def group_collinear_types(profiles: TypeProfiles, pairs: pd.DataFrame, cell_types: pd.Index) -> pd.DataFrame:
    """Return the indicator matrix of groups, named "A + B", x `cell_types`.

    The groups are the connected sets of types that are too alike, and each type with the one whose markers are most
    like its own, if they are collinear.
    """
    connected = {name: frozenset([name]) for name in cell_types}
    for a, b in pairs.loc[pairs["too_alike"], ["cell_type", "other"]].to_numpy():
        connected |= dict.fromkeys(connected[a] | connected[b], connected[a] | connected[b])
    markers = profiles.cpm[:, profiles.select_markers(MARKER_COUNT)]
    vectors = markers / (markers.mean(axis=0) + _PSEUDOCOUNT)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = vectors @ vectors.T - np.eye(len(vectors))
    groups = list(connected.values())
    for name, row in zip(cell_types, cosines, strict=True):
        if row.max() > _MIN_COLLINEAR_COSINE:
            groups.append(connected[name] | connected[cell_types[row.argmax()]])
    masks = [cell_types.isin(group) for group in dict.fromkeys(groups) if 1 < len(group) < len(cell_types)]
    names = pd.Index([" + ".join(cell_types[mask]) for mask in masks], dtype="str")
    return pd.DataFrame(np.reshape(masks, (len(masks), len(cell_types))), names, cell_types, dtype=float)


def list_collinear_pairs(pairs: pd.DataFrame) -> list[str]:
    """Name the pairs that are too alike to separate."""
    return [f"{a} ~ {b}" for a, b in pairs.loc[pairs["too_alike"], ["cell_type", "other"]].to_numpy()]
