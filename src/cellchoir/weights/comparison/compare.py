"""`compare_weights`: whether the RNA content of cell types differs between groups of bulk samples."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from cellchoir.design.levels import ReferenceLevels, order_levels, parse_reference_levels
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion, concat_exclusions
from cellchoir.extras import import_extra
from cellchoir.identifiers.sources import name_sources
from cellchoir.io.tables.samples import TableSource
from cellchoir.options import document_parameters
from cellchoir.progress import track_step
from cellchoir.stats.multiple_testing import adjust_p_values
from cellchoir.weights.comparison import classifier
from cellchoir.weights.comparison.groups import assign_groups, encode_replicates
from cellchoir.weights.comparison.organ import (
    PAIR_COLUMNS,
    OrganComparison,
    compare_cell_pairs,
    compare_samples,
    label_quantities,
)
from cellchoir.weights.comparison.result import WeightComparison
from cellchoir.weights.result import CellWeights

type WeightsSource = CellWeights | str | os.PathLike[str]
type Replicates = Literal["samples", "cell-pairs"]

ALL_ORGANS = "all organs"


@document_parameters
def compare_weights(
    folders: WeightsSource | Sequence[WeightsSource] | Mapping[str, WeightsSource],
    groups: TableSource,
    *,
    replicates: Replicates = "samples",
    donor: str | None = None,
    reference_level: ReferenceLevels | None = None,
    classify: bool = True,
    seed: int = 0,
) -> WeightComparison:
    """Test whether the ratios of cell types' weights differ between groups, and predict the groups from them.

    Parameters
    ----------
    folders
        Results of `cell_weights` or their folders: one, a list, or a dict by name. A group may have its own.
    groups
        A row per sample, with `group` and perhaps `organ`. Where folders repeat a name, `folder` says which is meant.
        Every pair of groups is compared.
    donor
        The column of `groups` that names the donor, or "none". By default it is detected. A donor's samples in one
        group and organ are averaged for the tests, and held out together by the classifier.
    reference_level
        The baseline group, as "group=LEVEL". By default a group named like a control, or else the table's first.
    replicates
        "samples" takes bulk samples as the replicates. "cell-pairs" is the procedure of Tejima et al. (2024), which
        takes every pair of cells as one, and so finds changes between two draws of one tissue.
    classify
        Also predict held-out replicates' groups. Without the `ml` extra this is left out, and the findings say so.

    Returns
    -------
    The ratios, their tests, and the classifier's scores and importances.

    Raises
    ------
    InputError
        If the table does not match the folders, or no organ has two groups of two samples with two types in common.

    Examples
    --------
    >>> import cellchoir as cc
    >>> data = cc.simulate.simulate_mixtures(content={"big": 3, "small": 1}, n_samples=6, n_genes=200, n_cells=50)
    >>> weights = cc.cell_weights(data.reference, data.bulk, data.cell_fractions, cell_type="cell_type")
    >>> groups = pd.DataFrame({"group": ["young", "old"] * 3}, index=data.bulk.index)
    >>> (cc.compare_weights(weights, groups, classify=False).tests["p_adjusted"] < 0.01).tolist()
    [False]
    """
    if replicates not in get_args(Replicates.__value__):
        raise InputError(f"There are no replicates {replicates!r}. Set replicates to 'samples' or 'cell-pairs'.")
    reference_levels = parse_reference_levels(reference_level)
    if unknown := [column for column in reference_levels if column.strip().casefold() != "group"]:
        raise InputError(f"reference_level names the column {format_name_list(unknown)}. Give it as group=LEVEL.")
    rng = np.random.default_rng(seed)
    results = {name: CellWeights.open(source) for name, source in name_sources(folders, "folder").items()}
    samples, dropped = assign_groups(results, groups, donor)
    order = order_levels(samples["group"].unique(), next(iter(reference_levels.values()), None), column="group")
    samples = samples.sort_values("group", key=lambda labels: labels.map(order.index), kind="stable")

    organs = {}
    with track_step("Testing the ratios"), threadpool_limits(1):
        for name, subset in samples.groupby("organ"):
            is_paper = replicates == "cell-pairs"
            organ = compare_cell_pairs(subset, results, rng) if is_paper else compare_samples(subset, results)
            dropped += organ.dropped
            if organ.tests["p_value"].notna().any():
                quantities = label_quantities(organ.tests, subset, results)
                organs[name] = organ._replace(tests=organ.tests.assign(quantity=quantities))
            else:
                reason = "has no two groups with replicates of two usable types"
                dropped.append(Exclusion("organ", name, "", reason, "not_testable"))
    if not organs:
        sizes = samples.assign(code=encode_replicates(samples)).groupby(["organ", "group"])["code"].nunique()
        raise InputError(
            "Nothing can be tested: an organ needs two groups of two or more samples of different donors, which "
            "share two cell types that can be told apart. "
            f"Found: {', '.join(f'{n} of {g!r} in {o!r}' for (o, g), n in sizes.head(10).items())}. "
            "Add samples, or give the folders' cell types the same names."
        )
    tests = _concatenate_organs({name: organ.tests for name, organ in organs.items()})
    tests.insert(len(tests.columns) - 1, "p_adjusted", adjust_p_values(tests["p_value"].to_numpy()))
    with track_step("Classifying"):
        scores, importances, predictions, skipped = _classify_groups(organs if classify else {}, rng)
    return WeightComparison(
        ratios=pd.concat(map(_stack_ratios, organs.values()), ignore_index=True),
        tests=tests,
        classifier=scores,
        importances=importances,
        predictions=predictions,
        dropped=concat_exclusions(dropped, skipped),
        settings={
            "folders": list(results),
            "groups": order,
            "replicates": replicates,
            "donor": donor,
            "reference_level": order[0],
            "classify": classify,
            "seed": seed,
        },
    )


def _concatenate_organs(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["organ"]).reset_index("organ").reset_index(drop=True)


def _stack_ratios(organ: OrganComparison) -> pd.DataFrame:
    table = organ.replicates.merge(organ.ratios.columns.to_frame(index=False, name=PAIR_COLUMNS), how="cross")
    log2 = organ.ratios.to_numpy().ravel()
    return table.assign(ratio=2**log2, log2_ratio=log2)[~np.isnan(log2)]


def _classify_groups(
    organs: Mapping[str, OrganComparison], rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame, list[Exclusion]]:
    """Classify within each organ, and then with all organs of the samples that have them all."""
    models = {name: {name: np.arange(len(organ.replicates))} for name, organ in organs.items()}
    if len(organs) > 1:
        models[ALL_ORGANS] = _find_shared_rows(organs)
    scores, gains, dropped = [], [], []
    predictions: list[tuple[str, ...]] = []
    for model, rows in models.items():
        first = next(iter(rows))
        replicates = organs[first].replicates.iloc[rows[first]]
        sizes = (
            pd.Series(encode_replicates(replicates)).groupby(replicates["group"].array).transform("nunique").to_numpy()
        )
        is_used, too_few = sizes >= classifier.MIN_PER_GROUP, f"{classifier.MIN_PER_GROUP} or more samples"
        codes, groups = pd.factorize(replicates["group"][is_used])
        if len(groups) < 2:
            named = " that have one name in every organ" * (model == ALL_ORGANS)
            dropped.append(
                Exclusion("classifier", model, "", f"It needs two groups of {too_few}{named}.", "not_testable")
            )
            continue
        try:
            for module in ("lightgbm", "optuna"):
                import_extra(module, extra="ml")
        except InputError as error:
            dropped.append(Exclusion("classifier", model, "", str(error), "not_testable"))
            continue
        small = replicates["group"][~is_used].unique()
        dropped += [
            Exclusion("group", group, model, f"is not classified, which needs {too_few}", "not_testable")
            for group in small
        ]
        predicted, by_pair = _cross_validate_organs(
            organs, {name: subset[is_used] for name, subset in rows.items()}, codes, rng
        )
        scores.append(
            [model, len(codes), *classifier.score_predictions(codes, predicted), np.bincount(codes).max() / len(codes)]
        )
        gains += [(model, *pair, gain, gain / (by_pair.sum() or 1)) for pair, gain in by_pair.items()]
        predictions += zip(
            [model] * len(codes), replicates["sample"][is_used], groups[codes], groups[predicted], strict=True
        )
    return (
        pd.DataFrame(scores, columns=["organ", "n", *classifier.Scores._fields, "chance"]),
        pd.DataFrame(gains, columns=["model", "organ", *PAIR_COLUMNS, "gain", "share"]),
        pd.DataFrame(predictions, columns=["organ", "sample", "group", "predicted"]),
        dropped,
    )


def _find_shared_rows(organs: Mapping[str, OrganComparison]) -> dict[str, np.ndarray]:
    """Find each organ's rows for the samples that all of them have, under one name and in one group."""
    rows = {}
    for name, organ in organs.items():
        keys = pd.MultiIndex.from_frame(organ.replicates[["group", "sample"]])
        rows[name] = pd.Series(np.arange(len(keys)), keys)[~keys.duplicated(keep=False)]
    return {name: subset.to_numpy() for name, subset in pd.concat(rows, axis="columns", join="inner").items()}


def _cross_validate_organs(
    organs: Mapping[str, OrganComparison], rows: Mapping[str, np.ndarray], codes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, pd.Series]:
    """Return the held-out predictions, and the gains by (organ, numerator, denominator), largest first."""
    ratios = {name: organs[name].ratios.iloc[subset].reset_index(drop=True) for name, subset in rows.items()}
    features = pd.concat(ratios, axis="columns")

    def select_features(training: np.ndarray) -> np.ndarray:
        return np.concatenate([organs[name].select(subset[training]) for name, subset in rows.items()])

    first = next(iter(rows))
    replicates = encode_replicates(organs[first].replicates.iloc[rows[first]])
    predicted, gains = classifier.cross_validate(features.to_numpy(), codes, select_features, rng, replicates)
    return predicted, pd.Series(gains, features.columns).sort_values(ascending=False, kind="stable")
