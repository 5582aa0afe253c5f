"""One organ's ratios and tests, with bulk samples or with pairs of cells as the replicates."""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.stats.multiple_testing import MAX_FDR, adjust_p_values
from cellchoir.stats.profile_denoising import EffectiveCounts
from cellchoir.stats.ranks import run_kruskal_wallis
from cellchoir.weights.cell_fits import N_DRAWN
from cellchoir.weights.comparison.changes import Changes, average_replicates, compute_contrast, fit_changes
from cellchoir.weights.comparison.groups import encode_replicates
from cellchoir.weights.comparison.result import CONTENT, TOTAL_RNA
from cellchoir.weights.intervals import CONFIDENCE_LEVEL
from cellchoir.weights.profile_fit import Mixtures, build_marker_model
from cellchoir.weights.result import CellWeights

PAIR_COLUMNS = ["numerator", "denominator"]
_TEST_COLUMNS = [*PAIR_COLUMNS, "group", "baseline", "n", "effect", "lower", "upper", "p_value"]
_MARKER_COUNT, _MIN_GENES, _MIN_CPM = 45, 10, 2.0
_PAPER_DRAWS, _PAPER_LEVEL = 100, 0.01


class OrganComparison(NamedTuple):
    """Replicates, their ratios and the tests."""

    replicates: pd.DataFrame  # `organ`, `folder`, `sample`, `group` and optionally `donor`.
    ratios: pd.DataFrame  # Replicates x pairs of types, as log2.
    tests: pd.DataFrame
    select: Callable[[np.ndarray], np.ndarray]  # Marks the pairs that a classifier trained on these rows may use.
    dropped: list[Exclusion]


def compare_samples(samples: pd.DataFrame, folders: Mapping[str, CellWeights]) -> OrganComparison:
    """Measure all of an organ's samples against the mean of its folders' references, and test each pair of types."""
    organ, entries = samples["organ"].iloc[0], {name: folders[name] for name in samples["folder"].unique()}
    fractions = _get_known_fractions(samples, entries)
    fractions = fractions.loc[:, fractions.any()].sort_index(axis="columns")
    types = fractions.columns
    weights = pd.concat([result.get_calibration_factors()["weight"] for result in entries.values()])
    typical = np.exp(np.log(weights).groupby(level=0).mean()[types].to_numpy())
    changes, dropped = _fit_sample_weights(entries, fractions, typical, organ)

    flags = pd.concat([result.weights for result in entries.values()])
    unidentified = flags.loc[flags["code"].isin(["collinear", "too_few_cells"]), "reason"].groupby(level=0).first()
    dropped += [Exclusion("cell type", name, organ, reason, "not_identified") for name, reason in unidentified.items()]
    pairs = list(combinations(np.flatnonzero(~types.isin(unidentified.index)).tolist(), 2))
    codes, groups = pd.factorize(samples["group"])
    replicate_codes = encode_replicates(samples)
    membership = np.unique(replicate_codes)[:, None] == replicate_codes

    def test_pairs(rows: np.ndarray) -> pd.DataFrame:
        replicates = [np.unique(replicate_codes[rows[codes[rows] == code]]) for code in range(len(groups))]
        records = []
        for a, b in pairs:
            means = average_replicates(changes, (a, b), membership)
            for baseline, group in combinations(range(len(groups)), 2):
                n, effect, error, df, p_value = compute_contrast(means, (0, 1), replicates[group], replicates[baseline])
                bounds = (effect + np.array([0, -1, 1]) * stdtrit(df, (1 + CONFIDENCE_LEVEL) / 2) * error) / np.log(2)
                records.append([types[a], types[b], groups[group], groups[baseline], n, *bounds, p_value])
        return pd.DataFrame(records, columns=_TEST_COLUMNS)

    def select_pairs(rows: np.ndarray) -> np.ndarray:
        adjusted = adjust_p_values(test_pairs(rows)["p_value"].to_numpy(dtype=float))
        return np.asarray((adjusted < MAX_FDR).reshape(len(pairs), -1).any(axis=1))

    log2 = changes.log_weights / np.log(2)
    ratios = pd.DataFrame({(types[a], types[b]): log2[:, a] - log2[:, b] for a, b in pairs})
    return OrganComparison(samples, ratios, test_pairs(np.arange(len(samples))), select_pairs, dropped)


def label_quantities(tests: pd.DataFrame, samples: pd.DataFrame, folders: Mapping[str, CellWeights]) -> list[str]:
    """Name the quantity that each test compares.

    Bulk measures cells times content. Only fractions that were measured in the two groups can separate the factors,
    and a single row of fractions for all their samples was not.
    """
    fractions = _get_known_fractions(samples, folders).round(9)
    rows = pd.Series(np.unique(fractions, axis=0, return_inverse=True)[1]).groupby(samples["group"].to_numpy()).agg(set)
    return [
        CONTENT if len(rows[group] | rows[baseline]) > 1 else TOTAL_RNA
        for group, baseline in zip(tests["group"], tests["baseline"], strict=True)
    ]


def _get_known_fractions(samples: pd.DataFrame, folders: Mapping[str, CellWeights]) -> pd.DataFrame:
    keys = pd.MultiIndex.from_frame(samples[["folder", "sample"]])
    return pd.concat({name: result.fractions for name, result in folders.items()}).loc[keys].fillna(0)


def _fit_sample_weights(
    folders: Mapping[str, CellWeights], fractions: pd.DataFrame, weights: np.ndarray, organ: str
) -> tuple[Changes, list[Exclusion]]:
    """Pool the references, choose markers, and fit. A folder's own reference would put its noise into its group."""
    bulk = pd.concat({name: result.bulk for name, result in folders.items()}).loc[fractions.index]
    is_shared = bulk.notna().all()
    dropped = [
        Exclusion("gene", gene, organ, "is not in all of the organ's folders", "not_shared")
        for gene in bulk.columns[~is_shared]
    ]
    bulk = bulk.loc[:, is_shared].sort_index(axis="columns").astype(float)
    units = 1e6 / bulk.sum(axis="columns").clip(lower=1e-9)
    cpm = bulk.mul(units, axis="index")
    # A type's lowest level stands for one count, which gives its depth. The deeper reference counts for more.
    depths = [1 / result.profiles[result.profiles > 0].min(axis="columns") for result in folders.values()]
    sums = [
        result.profiles[bulk.columns].mul(entries, axis="index")
        for result, entries in zip(folders.values(), depths, strict=True)
    ]
    counts = pd.concat(sums).groupby(level=0).sum().loc[fractions.columns].to_numpy()
    totals = [
        result.profiles.sum(axis="columns") * depth for result, depth in zip(folders.values(), depths, strict=True)
    ]
    depth = pd.concat(totals).groupby(level=0).sum()[fractions.columns].to_numpy()[:, None] / 1e6
    genes = np.flatnonzero((cpm.mean() > _MIN_CPM) & counts.any(axis=0))
    if len(genes) < _MIN_GENES:
        raise InputError(
            f"The folders {format_name_list(folders)} share {len(genes)} expressed genes; at least {_MIN_GENES} are "
            "needed. Fit them with references that name genes alike, or tell organs apart in a column 'organ'."
        )
    reference = EffectiveCounts(counts[:, genes], np.tile(depth, len(genes)))
    markers, model = build_marker_model(reference, _MARKER_COUNT)
    read_sizes = units * (bulk % 1 == 0).all(axis="columns")
    mixtures = Mixtures(cpm.to_numpy()[:, genes[markers]], fractions.to_numpy(), read_sizes.to_numpy())
    return fit_changes(mixtures, model, weights), dropped


def compare_cell_pairs(
    samples: pd.DataFrame, folders: Mapping[str, CellWeights], rng: np.random.Generator
) -> OrganComparison:
    """Follow the paper: rank-test the ratios of all pairs of cells, and draw 100 of each group's for the classifier."""
    organ, fits = samples["organ"].iloc[0], samples[["organ", "folder", "group"]].drop_duplicates()
    if not (fits["folder"].is_unique and fits["group"].is_unique):
        raise InputError(
            f"Pairs of cells need one folder for each group of {organ!r}, since a cell has one weight in a folder. "
            "Run `cellchoir weights` on each group, or set replicates to 'samples'."
        )
    logs = [_get_log_cell_weights(folders[name]) for name in fits["folder"]]
    types, groups = sorted(set.intersection(*map(set, logs))), list(fits["group"])
    dropped = [
        Exclusion("cell type", name, organ, "is not in every group", "not_shared")
        for name in sorted(set().union(*logs) - {*types})
    ]
    drawn, records = {}, []
    for a, b in combinations(types, 2):
        ratios = [np.sort(np.subtract.outer(entries[a], entries[b]), axis=None) for entries in logs]
        drawn[a, b] = np.concatenate([rng.choice(entries, _PAPER_DRAWS) for entries in ratios])
        for baseline, group in combinations(range(len(groups)), 2):
            both = np.concatenate([ratios[baseline], ratios[group]])
            # With two groups this is the Mann-Whitney test.
            is_group = np.arange(len(both)) >= len(ratios[baseline])
            _, (p_value,) = run_kruskal_wallis(both[:, None], is_group.astype(int))
            effect = np.median(ratios[group]) - np.median(ratios[baseline])
            records.append([a, b, groups[group], groups[baseline], len(both), effect, np.nan, np.nan, p_value])
    tests = pd.DataFrame(records, columns=_TEST_COLUMNS)
    chosen = (tests.groupby(PAIR_COLUMNS, sort=False)["p_value"].min() < _PAPER_LEVEL).to_numpy()
    draws = fits.merge(pd.DataFrame({"sample": [f"draw{n + 1}" for n in range(_PAPER_DRAWS)]}), how="cross")
    return OrganComparison(
        draws[["organ", "folder", "sample", "group"]], pd.DataFrame(drawn), tests, lambda _: chosen, dropped
    )


def _get_log_cell_weights(result: CellWeights) -> dict[str, np.ndarray]:
    """Return the paper's log2 weights of each present type's cells. A zero takes the type's lowest positive weight."""
    cells = result.cell_weights[result.cell_weights["n_fits"] > 0]
    if result.settings["estimator"] != "cells":  # Undo the scaling of each type's cells to the profile fit.
        fitted = result.sensitivity[result.sensitivity["n_drawn"] == N_DRAWN].set_index("cell_type")["weight"]
        cells = cells.assign(weight=cells["weight"] * cells["cell_type"].map(fitted / result.weights["weight"]))
    return {
        name: np.log2(entries.clip(lower=entries[entries > 0].min()).to_numpy())
        for name, entries in cells.groupby("cell_type")["weight"]
        if (entries > 0).any()
    }
