"""Selection of one measure per sample, from tables that list several: counts, TPM, FPKM, coverage and so on."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.columns import normalize_column_name

logger = logging.getLogger(__name__)

STAR_COLUMNS = ["unstranded", "forward strand", "reverse strand"]
# An unstranded library has half of its reads on each strand. These are fractions on the cohort's major strand.
_MIN_MEDIAN_STRAND_FRACTION, _MIN_STRAND_FRACTION = 0.8, 0.6


class Measure(IntEnum):
    """The kinds of numeric column, in order of preference."""

    ESTIMATED_COUNTS = auto()
    COUNTS = auto()
    UNNAMED = auto()
    TPM = auto()
    CPM = auto()
    FPKM = auto()
    LOG = auto()
    GENERIC = auto()
    AUXILIARY = auto()


_PATTERNS = {
    Measure.ESTIMATED_COUNTS: "expectedcounts?|numreads|est(imated)?counts?|unstranded",
    Measure.COUNTS: "(raw|read|gene|fragment|exon|total|tot|num|n|unique|mapped|assigned)*(counts?|reads|fragments)",
    Measure.TPM: "tpms?|scaledestimate|abundance",
    Measure.CPM: "cpm|norm(ali[sz]ed)?(read)?counts?",
    Measure.FPKM: "[fr]pkms?(uq)?",
    Measure.LOG: r"(log\d*p?|ln)(counts?|tpm|cpm|[fr]pkm)",
    Measure.GENERIC: "cov(erage)?|values?|expr(ession)?|(avg)?signal|intensity",
    Measure.AUXILIARY: "([fr]pkm|tpm|count)?(conf(lo|hi)|ci(lower|upper)(bound)?|status|variance|sd|stderr)|isopct"
    "|count(uncertainty|dispersion)var|(eff(ective)?)?len(gth)?|detection(pval(ue)?)?|(abs)?call|pvalue",
}
_MEASURE = re.compile("|".join(f"(?P<{measure.name}>{pattern})" for measure, pattern in _PATTERNS.items()))
# These denote a measure only next to a sample's name: a column called "norm" may be a sample.
_AFFIXES = {"raw": Measure.COUNTS, "vst": Measure.LOG, "rlog": Measure.LOG}
_AFFIXES |= dict.fromkeys(["norm", "normalized", "normalised"], Measure.CPM)
_SEPARATOR = re.compile(r"(?!\))[\W_]+")


@dataclass(frozen=True)
class MeasureSelection:
    """The `indices` of the columns to read, and their `samples`. A file's only sample has an empty name."""

    indices: list[int]
    samples: list[str]
    measure: Measure


def select_measure(columns: Sequence[str], is_empty: np.ndarray, name: str) -> MeasureSelection | None:
    """Select one column per sample if the column names denote measures. Return None if they denote samples.

    Examples
    --------
    >>> selection = select_measure(["FPKM.S1", "cov.S1", "FPKM.S2", "cov.S2"], np.zeros(4, bool), "table")
    >>> selection.indices, selection.samples
    ([0, 2], ['S1', 'S2'])
    """
    parsed = {index: _split_column_name(column) for index, column in enumerate(columns) if not is_empty[index]}
    unlabelled = {index: measure for index, (sample, measure) in parsed.items() if columns[index] and not sample}
    best = min(unlabelled, key=unlabelled.__getitem__, default=None)
    if best is not None and (unlabelled[best] < Measure.GENERIC or len(parsed) == 1):
        key = normalize_column_name(columns[best])
        if sum(bool(re.fullmatch(rf"{key}\d*", normalize_column_name(column))) for column in columns) > 1:
            if {measure for _, measure in parsed.values()} == {unlabelled[best]} and len(unlabelled) == 1:
                return None  # TPM, TPM.1, TPM.2: numbered samples of one measure.
            raise InputError(
                f"{name}: several columns are called {columns[best]!r}, and the header does not name their samples. "
                "Use one header row, with names such as 'S1_TPM'."
            )
        if unlabelled[best] == Measure.ESTIMATED_COUNTS or 2 * len(unlabelled) >= len(parsed):
            return MeasureSelection([best], [""], unlabelled[best])

    by_sample: dict[str, dict[Measure, int]] = {}
    for index, (sample, measure) in parsed.items():
        by_sample.setdefault(sample, {}).setdefault(measure, index)
    by_sample.pop("", None)
    groups = [measures.keys() for measures in by_sample.values() if len(measures) > 1]
    if 2 * len(groups) <= len(by_sample):
        summaries = {index for index, measure in unlabelled.items() if measure < Measure.GENERIC}
        indices = [index for index in range(len(columns)) if index not in summaries]
        return MeasureSelection(indices, [columns[i] for i in indices], Measure.UNNAMED) if summaries else None
    measure = min(set(Measure).intersection(*groups), default=Measure.AUXILIARY)
    if measure == Measure.AUXILIARY:
        raise InputError(f"{name}: the samples have no measure in common ({format_name_list(columns)}). Keep one.")
    selected = {sample: measures[measure] for sample, measures in by_sample.items() if measure in measures}
    return MeasureSelection(list(selected.values()), list(selected), measure)


def select_star_column(totals: np.ndarray, names: Sequence[str]) -> int:
    """Select one of `STAR_COLUMNS` for all files, from their `totals` of shape (n_files, 3).

    The unstranded counts are valid for every library, so they serve unless all libraries share one strand.
    """
    stranded_totals = totals[:, 1:].sum(axis=1)
    has_reads = stranded_totals > 0
    fractions = totals[has_reads, 1:] / stranded_totals[has_reads, None]
    if not len(fractions):
        return 0
    strand = int(np.median(fractions, axis=0).argmax())
    is_discordant = fractions[:, strand] < _MIN_STRAND_FRACTION
    if np.median(fractions[:, strand]) > _MIN_MEDIAN_STRAND_FRACTION and not is_discordant.any():
        return 1 + strand
    if is_discordant.any() and fractions.max() > _MIN_MEDIAN_STRAND_FRACTION:
        lowest, highest = np.array(names)[has_reads][np.argsort(fractions[:, strand])[[0, -1]]]
        logger.warning("%s and %s differ in strandedness, so all files are read as unstranded", lowest, highest)
    return 0


def _split_column_name(column: str) -> tuple[str, Measure]:
    """Split a name such as `S1_TPM` or `FPKM.S1` into sample and measure. The longest measure name wins."""
    separators = list(_SEPARATOR.finditer(column))
    splits = [("", column)]
    splits += [(column[: match.start()], column[match.end() :]) for match in separators]
    splits += [(column[match.end() :], column[: match.start()]) for match in reversed(separators)]
    for sample, text in splits:
        if match := _MEASURE.fullmatch(normalize_column_name(text)):
            return sample, Measure[str(match.lastgroup)]
    for sample, text in splits[1:]:
        if sample and (measure := _AFFIXES.get(normalize_column_name(text))):
            return sample, measure
    return column, Measure.UNNAMED
