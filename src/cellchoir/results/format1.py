"""Derive what format 1 did not store. Its messages are frozen, so only this module may parse them."""

import re

import pandas as pd

from cellchoir.exclusions import ExclusionCode

# Each pattern is matched at the start of a reason, where no user's label can stand. The first match wins.
_REASONS: dict[ExclusionCode, str] = {
    "not_variable": "not variable",
    "ambient_rna": "background: ",
    "not_measured": "not measured",
    "low_expression": r"under \S+ counts in too many",
    "too_few_samples": r"fewer than \d+ (samples|in its cohort)|too many samples lack",
    "not_identified": r"fewer than \d+ reference cells|too alike",
    "too_few_cells": r"(fewer than|under) \d+ cells",
    "too_few_genes": r"(the studies share |has )?(fewer than|under) \d+ (variable |of its |of the )?genes"
    "|too few measured",
    "no_counts": "(has |its cells have |were drawn, but have )?no counts|is zero in",
    "no_profiles": "has no (usable profile|profile|value in any view)",
    "not_shared": "chosen in too few|(is )?not in (every|all of)",
    "imputed": "not in the new data",
    "varies_within_sample": "varies",
    "duplicate": "its name is repeated|several ids",
    "unlabelled": "no label|none of its cells|in the atlas, without|has no (value in|group)|reference sample without",
    "constant": "constant or empty|does not vary",
    "artefact": "is an artefact|is a spike-in|set by the protocol",
    "alone_in_batch": "no two of its samples|alone in its batch",
    "missing_values": "no values|has no (values|scores|known|position)|lacks a|missing, so",
    "not_testable": "too few|fewer than two states|has no two groups|is not classified",
    "unmatched": "(is )?not (in the|a sample of|a cell type|a class)|has no (match|view)|is in (no folder|the model)"
    "|has (a weight|signatures|known fractions) but|in a signature|in .*, but match no cell|the known fractions leave",
    "annotation": "annotation|holds text|has no name, so|.* is one sample, read from",
    "not_a_gene": "is not a gene|has no name|a summary row|a spreadsheet turned",
    "invalid_value": ".* is not a number",
    "summary": "is a total",
    "outside_tissue": "is outside the tissue",
    "low_depth": "has a tenth or less",
    "outlier": "is an outlier",
    "subsampled": "count towards",
    "calibration": "calibrated the weights",
    "replaced": "replaced by",
    "other": "",
}


def add_exclusion_codes(dropped: pd.DataFrame) -> pd.DataFrame:
    """Return the exclusion table with a `code` column, derived from `reason` if the table has none."""
    if "code" in dropped:
        return dropped
    codes = {
        reason: next(code for code, pattern in _REASONS.items() if re.match(pattern, reason))
        for reason in dropped["reason"].unique()
    }
    is_test = dropped["kind"].isin(["classifier", "differential test"])  # Their reasons are arbitrary error messages.
    return dropped.assign(code=dropped["reason"].map(codes).astype("str").mask(is_test, "not_testable"))
