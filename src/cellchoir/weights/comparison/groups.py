"""Assign a group and an organ to each sample of several weight directories."""

import re
from collections.abc import Collection, Mapping
from pathlib import PurePath

import numpy as np
import pandas as pd

from cellchoir.design.donors import resolve_donors
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.text import MISSING_VALUES, format_label, normalize_label
from cellchoir.io.tables.samples import TableSource, is_row_numbers, read_text_table
from cellchoir.weights.result import CellWeights

_COLUMNS = ["organ", "folder", "sample", "group"]
DEFAULT_ORGAN = "tissue"


def assign_groups(
    results: Mapping[str, CellWeights], groups: TableSource, donor: str | None = None
) -> tuple[pd.DataFrame, list[Exclusion]]:
    """Return `organ`, `folder`, `sample`, `group` and, if a donor repeats, `donor`; and the excluded samples."""
    table, name = _read_groups(groups, donor)
    available = pd.DataFrame(
        [(folder, sample) for folder, value in results.items() for sample in value.fractions.index],
        columns=["folder", "sample"],
    )
    matched = table.reset_index(names="row").merge(available, on="sample", suffixes=("_named", ""))
    if "folder_named" in matched:
        named = {path: _resolve_directory_name(path, results) for path in table["folder"]}
        if len(matched) and not any(named.values()):
            raise InputError(
                f"{name}: column 'folder' holds {format_name_list(named)}. Use {format_name_list(results, 10)}."
            )
        matched = matched[matched["folder_named"].map(named) == matched["folder"]]
    matched = _disambiguate_samples(matched)
    if matched.empty:
        raise InputError(
            f"{name}: none of its samples ({format_name_list(table['sample'])}) is in the folders "
            f"({format_name_list(results)}), which hold {format_name_list(available['sample'])}. Put the samples' "
            "names in the first column."
        )
    is_shared = matched.duplicated("row")
    if len(ambiguous := matched[matched.duplicated(["folder", "sample"]) | (is_shared & ("organ" in matched))]):
        raise InputError(
            f"{name}: the rows of {format_name_list(ambiguous['sample'].unique())} are ambiguous. "
            f"Give each sample one row, with a column 'folder' that holds one of {format_name_list(results, 10)}."
        )
    if "organ" not in matched:
        # One row for a sample in several folders is an animal with several organs.
        matched = matched.assign(
            organ=matched["folder"] if is_shared.any() or _are_distinct_organs(matched, results) else DEFAULT_ORGAN
        )

    absent = table["sample"].drop(matched["row"].unique())
    no_label = MISSING_VALUES - {"-"} if matched["group"].eq("+").any() else MISSING_VALUES
    is_labelled = ~matched[["group", "organ"]].isin(no_label).any(axis="columns")
    matched = matched[is_labelled].filter([*_COLUMNS, "donor"]).reset_index(drop=True)
    if matched["group"].nunique() < 2:
        raise InputError(
            f"{name}: the folders' samples are in fewer than two groups "
            f"({format_name_list(matched['group'].unique())}). Give two or more. Where folders repeat a sample's name, "
            "give each a row and add a column 'folder'."
        )
    unused = available.merge(matched, how="left_anti", on=["folder", "sample"])
    dropped = [
        Exclusion("sample", row.sample, row.folder, "has no group or organ", "unlabelled")
        for row in unused.itertuples()
    ]
    return matched, dropped + [Exclusion("sample", sample, "", "is in no folder", "unmatched") for sample in absent]


def encode_replicates(samples: pd.DataFrame) -> np.ndarray:
    """Return an integer code for each row. The rows of one donor in one group share a code."""
    if "donor" not in samples:
        return np.arange(len(samples))
    return np.asarray(samples.groupby(["group", "donor"], sort=False).ngroup())


def _resolve_directory_name(path: str, results: Collection[str]) -> str | None:
    """Resolve `path` to a directory's name, which is that of its parent where last components collide."""
    return next((name for name in (path, *reversed(PurePath(path).parts[-2:])) if name in results), None)


def _disambiguate_samples(matched: pd.DataFrame) -> pd.DataFrame:
    """Where a name has several rows or folders, keep those whose organ and group are words of the folder's name."""
    labels = matched[matched.columns.intersection(["organ", "group"])].to_numpy()
    n_words = [
        sum(_normalize_words(label) in _normalize_words(folder) for label in value)
        for value, folder in zip(labels, matched["folder"], strict=True)
    ]
    matched = matched.assign(n_words=n_words)
    for keys in (["folder", "sample"], ["row"]):
        matched = matched[matched["n_words"] == matched.groupby(keys)["n_words"].transform("max")]
    return matched


def _normalize_words(text: str) -> str:
    return re.sub(r"[\s_./-]+", " ", f" {normalize_label(text)} ")


def _are_distinct_organs(matched: pd.DataFrame, results: Mapping[str, CellWeights]) -> bool:
    """Return whether the directories share under 2 cell types, or differ in types and each hold 2 groups."""
    n_groups = matched.groupby("folder")["group"].nunique()
    types = {frozenset(results[folder].weights.index) for folder in n_groups.index}
    return len(frozenset.intersection(*types)) < 2 or (len(types) > 1 and bool(n_groups.min() > 1))


def _read_groups(groups: TableSource, donor: str | None) -> tuple[pd.DataFrame, str]:
    """Read every cell as text. Unlike other tables of samples, this one may repeat a name."""
    table, name, _ = read_text_table(groups, "the groups")
    table = table.astype(object).map(format_label).astype("str").rename(columns=lambda title: title.strip().casefold())
    if "group" not in table or (table.columns[0] == "group" and "sample" not in table) or not table.columns.is_unique:
        raise InputError(
            f"{name}: needs the samples' names first, and one column called 'group'. "
            f"Found: {format_name_list(table.columns, 30)}."
        )
    first = table.iloc[:, 0]
    if "sample" in table:
        first = table["sample"]
    elif is_row_numbers(first) and not table.columns[0] and table.columns[1] not in _COLUMNS:
        first = table.iloc[:, 1]
    candidates = table.mask(table.isin(MISSING_VALUES)).set_axis(table.index.astype("str"))
    if donor is None:  # Sample names such as "mouse1" repeat between folders without naming one donor.
        candidates = candidates.loc[:, ~table.columns.isin(_COLUMNS) & table.ne(first, axis="index").any()]
    donors = resolve_donors(candidates, donor and donor.strip().casefold())
    table = table[table.columns.intersection(_COLUMNS)]
    table = table.loc[:, table.ne("").any() | (table.columns == "group")].assign(sample=first)
    for column in table.columns.intersection(["organ", "group"]):  # "Old" among "old" is a typo.
        table[column] = (
            table[column].groupby(table[column].map(normalize_label)).transform(lambda value: value.mode().iloc[0])
        )
    if donors is not None:
        table["donor"] = donors.to_numpy()
    return table.drop_duplicates(), name
