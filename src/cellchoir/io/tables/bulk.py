"""Bulk expression from any source, as one clean samples x genes table on a known scale."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.columns import normalize_column_name, require_unique_labels
from cellchoir.identifiers.gene_names import strip_version
from cellchoir.identifiers.genes import match_genes, merge_duplicate_columns
from cellchoir.identifiers.maps import NO_MAPS, NameMaps
from cellchoir.identifiers.sources import derive_names_from_paths, describe_source, ensure_list
from cellchoir.io.tables.exons import compute_union_lengths, find_exons
from cellchoir.io.tables.frames import convert_frame, read_anndata
from cellchoir.io.tables.layout import Expression, read_expression
from cellchoir.io.tables.mappings import MappingSource, read_transcript_table
from cellchoir.io.tables.measures import select_star_column
from cellchoir.io.tables.numbers import parse_numbers
from cellchoir.io.tables.samples import LENGTH_COLUMN, TOTAL_ROW
from cellchoir.io.tables.scale import MAX_LOG, detect_scale
from cellchoir.io.tables.scale import Scale as Scale
from cellchoir.io.tables.sheet import FilePath

type BulkSource = FilePath | pd.DataFrame | pd.Series | AnnData

_MONTH = "jan|feb|m[aä]r|mrz|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz]"
_DATE_REASON = "a spreadsheet turned this gene's name into a date"
_NON_GENE_PATTERNS = {
    "has no name": "",
    "a summary row, not a gene": rf"__.*|N_(unmapped|multimapping|noFeature|ambiguous)|{TOTAL_ROW.pattern}"
    "|no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique",
    _DATE_REASON: rf"\d\d?[-./ ]+({_MONTH})[a-z]*\.?([-./ ]\d+)?"
    rf"|({_MONTH})[-./ ]\d+|\d{{1,4}}[-./]\d\d?[-./]\d{{1,4}}([ T][\d:]+)?",
    "describes the samples, and is not a gene": "age|sex|gender|(?-i:RIN|PMI)|bmi|batch|group|condition"
    "|(lib(rary)?[ ._]?size|norm[ ._]?factors?|size[ ._]?factors?|total[ ._]?(counts?|reads)|n?[ ._]?reads)",
}
_NON_GENE = re.compile("|".join(_NON_GENE_PATTERNS.values()), re.IGNORECASE)
_GENCODE_SYMBOL_FIELD = 5  # Of a FASTA header such as ENST...|ENSG...|OTTHUMG...|OTTHUMT...|TP53-201|TP53|...
_MAX_METADATA_COLUMNS = 500
_MIN_TRUNCATED_GENES, _MAX_TRUNCATED_FRACTION = 100, 0.95


@dataclass(frozen=True)
class Bulk:
    """Bulk expression with unique names and finite values.

    Attributes
    ----------
    values
        Samples x genes, float64.
    genes, samples
        Annotations, indexed like the columns and the rows of `values`. Gene lengths are in the column `length`.
    scale
        "counts", "linear" (such as CPM or TPM) or "log".
    dropped
        What the source held and `values` does not.
    """

    values: pd.DataFrame
    genes: pd.DataFrame
    samples: pd.DataFrame
    scale: Scale
    dropped: list[Exclusion]


def read_bulk(
    source: BulkSource | Sequence[FilePath],
    *,
    transcripts: MappingSource | None = None,
    known_genes: pd.DataFrame | pd.Index | list[str] | None = None,
    maps: NameMaps = NO_MAPS,
) -> Bulk:
    """Read bulk expression. Duplicate genes are summed, or averaged if they are logs.

    Parameters
    ----------
    source
        A table of genes x samples, or several files with different samples. A DataFrame, AnnData or .h5ad file is
        samples x genes, and a Series is one sample.
    transcripts
        A table from transcript to gene, for the output of Salmon or kallisto.
    known_genes, maps
        The genes of the reference or model, as `match_genes` takes them. They show whether a table is transposed,
        and the scale is detected on the genes that match them.
    """
    sources = ensure_list(source)
    if not sources:
        raise InputError("No bulk file was given. Name at least one.")
    names = [describe_source(part, "the bulk data") for part in sources]
    known = known_genes if isinstance(known_genes, pd.DataFrame) else pd.DataFrame(index=known_genes)
    transcript_table = None if transcripts is None else read_transcript_table(transcripts)
    expressions = [_read_source(part, name, known.index) for part, name in zip(sources, names, strict=True)]
    _select_star_strand(expressions, names)
    matcher, parts = _GeneMatcher(known, maps), []
    for expression, name in zip(expressions, names, strict=True):
        require_unique_labels(expression.values.index, "sample", name)
        _drop_unusable(expression, name)
        _parse_lengths(expression, name)
        if transcript_table is not None:
            _rename_transcripts(expression, transcript_table, name)
        elif expression.is_transcripts:
            raise InputError(
                f"{name}: lists transcripts ({format_name_list(expression.values.columns)}), not genes. "
                "Give a table from transcript to gene as transcripts (--transcripts)."
            )
        scale = "counts" if expression.is_counts else _resolve_scale(expression, matcher, name)
        parts.append(_merge_duplicate_genes(expression, scale))
    return parts[0] if len(parts) == 1 else _join_files(parts, names)


@dataclass
class _GeneMatcher:
    """Marks the genes that match `known_genes`. Per-sample files list the same genes, so the last mask is reused."""

    known_genes: pd.DataFrame
    maps: NameMaps
    last: tuple[pd.Index, np.ndarray] | None = None

    def get_mask(self, genes: pd.DataFrame) -> np.ndarray | None:
        if not len(self.known_genes):
            return None
        if self.last is None or not self.last[0].equals(genes.index):
            match = match_genes(
                self.known_genes, genes, maps=self.maps, names=("", ""), min_shared=0, log_warnings=False
            )
            self.last = genes.index, genes.index.isin(match.pairs.index)
        return self.last[1]


def _read_source(source: BulkSource, name: str, known_genes: pd.Index) -> Expression:
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() != ".h5ad":
        return read_expression(source, known_genes)
    if isinstance(source, pd.DataFrame | pd.Series):
        return convert_frame(source, name, known_genes)
    return read_anndata(source, name)


def _select_star_strand(expressions: list[Expression], names: list[str]) -> None:
    """Reduce each STAR file to one column, the same for all."""
    files = {name: part for name, part in zip(names, expressions, strict=True) if part.is_star}
    totals = [part.values.loc[:, ~part.values.columns.str.startswith("N_")].sum(axis=1) for part in files.values()]
    index = select_star_column(np.reshape(totals, (-1, 3)), list(files))
    for name, expression in zip(names, expressions, strict=True):
        if expression.is_star:
            expression.select_rows([index], derive_names_from_paths([name]))


def _drop_unusable(expression: Expression, name: str) -> None:
    """Exclude rows that are not genes, samples without values, and genes that lack a value."""
    labels = expression.values.columns.tolist()
    candidates, integers = list(filter(_NON_GENE.fullmatch, labels)), list(filter(str.isdecimal, labels))
    unusable = {
        reason: [gene for gene in candidates if re.fullmatch(pattern, gene, re.IGNORECASE)]
        for reason, pattern in _NON_GENE_PATTERNS.items()
    }
    if 20 * len(integers) < len(labels):  # Among symbols, a number such as 44256 is a spreadsheet's serial date.
        unusable[_DATE_REASON] += [integer for integer in integers if re.fullmatch(r"[34]\d{4}", integer)]
    for reason, genes in unusable.items():
        expression.drop_genes(expression.values.columns.isin(genes), reason, "not_a_gene")
    samples, is_missing = expression.values.index, ~np.isfinite(expression.values.to_numpy())
    is_empty = is_missing.all(axis=1)
    if is_empty.all():
        raise InputError(f"{name}: holds no expression values. Give a table of genes and samples.")
    if is_empty.any():
        expression.dropped += [Exclusion("sample", s, "", "has no values", "missing_values") for s in samples[is_empty]]
        expression.values, is_missing = expression.values[~is_empty], is_missing[~is_empty]
    if is_missing.any(axis=0).mean() > 0.5:
        raise InputError(
            f"{name}: most genes lack a value in some sample, above all in "
            f"{expression.values.index[is_missing.sum(axis=1).argmax()]!r}. Write zeros as 0, or remove that sample."
        )
    expression.drop_genes(is_missing.any(axis=0), "lacks a finite value in some sample", "missing_values")


def _parse_lengths(expression: Expression, name: str) -> None:
    """Put the lengths into the column `length`. With a row per exon, each gets the length of its whole gene."""
    genes = expression.genes
    column = next((column for column in genes if LENGTH_COLUMN.fullmatch(normalize_column_name(column))), None)
    if column is None:
        return
    exons = find_exons(genes)
    lengths = parse_numbers(genes[column], name) if exons is None else compute_union_lengths(exons)[genes.index]
    expression.genes = genes.drop(columns=column).assign(length=np.asarray(lengths))
    if exons is not None:
        reason = "an exon that several transcripts share is counted once"
        is_duplicate = exons.assign(total=expression.values.sum().to_numpy()).duplicated().to_numpy()
        expression.drop_genes(is_duplicate, reason, "duplicate", "exon")


def _rename_transcripts(expression: Expression, table: pd.DataFrame, name: str) -> None:
    """Name each transcript after its gene, which takes its annotation from the transcript `table`."""
    fields = [transcript.split("|") for transcript in expression.values.columns.tolist()]
    ids = pd.Index([strip_version(parts[0]) for parts in fields])
    directions = []
    for index in (0, 1):
        rows = {strip_version(transcript): row for row, transcript in enumerate(table.iloc[:, index].tolist())}
        directions.append(np.array([rows.get(transcript, -1) for transcript in ids.tolist()]))
    index = max((0, 1), key=lambda index: np.count_nonzero(directions[index] >= 0))
    is_unmatched = directions[index] < 0
    if is_unmatched.mean() > 0.5:
        raise InputError(
            f"{name}: most transcripts ({format_name_list(ids[is_unmatched])}) are not in the transcript table "
            f"({format_name_list(table.iloc[:, 0])}). Use the table of the annotation that was quantified."
        )
    if all(len(parts) > _GENCODE_SYMBOL_FIELD for parts in fields):
        expression.genes = expression.genes.assign(symbol=[parts[_GENCODE_SYMBOL_FIELD] for parts in fields])
    expression.drop_genes(is_unmatched, "not in the transcript table", "unmatched", "transcript")
    matched = table.iloc[directions[index][~is_unmatched]]
    genes = pd.Index(matched.iloc[:, 1 - index].array)
    kept = {key: column.to_numpy() for key, column in expression.genes.items() if key in {"length", "symbol"}}
    expression.values = expression.values.set_axis(genes, axis="columns")
    expression.genes = matched.iloc[:, 2:].set_axis(genes).assign(**kept)


def _resolve_scale(expression: Expression, matcher: _GeneMatcher, name: str) -> Scale:
    """Detect the scale, and exclude the few columns that are impossible on it."""
    values = expression.values.to_numpy()
    sampled = values[:: max(1, len(values) // 50)]
    if (sampled == sampled.round()).all() and values.min() >= 0:
        return "counts"
    is_high, is_negative = values.max(axis=0) > MAX_LOG, values.min(axis=0) < 0
    # Matching is slow, and matters only if the columns that decide the scale are few enough to be metadata.
    may_be_metadata = any(0 < mask.sum() <= _MAX_METADATA_COLUMNS for mask in (is_high, is_negative))
    scale = detect_scale(values, name, matcher.get_mask(expression.genes) if may_be_metadata else None)
    is_impossible = is_high if scale == "log" else is_negative
    expression.drop_genes(is_impossible, f"has values that are impossible on the table's {scale} scale", "not_a_gene")
    return scale


def _merge_duplicate_genes(expression: Expression, scale: Scale) -> Bulk:
    """Merge duplicate genes. A merged gene's length is the mean over its rows, weighted by their abundance."""
    values = merge_duplicate_columns(expression.values, summed=scale != "log").rename_axis(index=None, columns=None)
    genes = expression.genes[~expression.genes.index.duplicated()].reindex(values.columns).rename_axis(columns=None)
    if "length" in genes and len(genes) < len(expression.genes):
        lengths = expression.genes["length"].where(expression.genes["length"] > 0).to_numpy()
        reads = expression.values.sum().clip(lower=1e-9).where(np.isfinite(lengths))
        genes["length"] = reads.groupby(level=0).sum() / (reads / lengths).groupby(level=0).sum()
    samples = pd.DataFrame(index=values.index) if expression.samples is None else expression.samples.loc[values.index]
    return Bulk(values, genes, samples, scale, expression.dropped)


def _join_files(parts: list[Bulk], names: list[str]) -> Bulk:
    """Stack the samples of several files over the genes that all of them hold."""
    scales = {part.scale: name for part, name in zip(parts, names, strict=True)}
    if "log" in scales and len(scales) > 1:
        description = " and ".join(f"{name} ({scale})" for scale, name in scales.items())
        raise InputError(f"The scales of {description} differ. Give all files on one scale.")
    gene_lists = {name: part.values.columns for part, name in zip(parts, names, strict=True)}
    shortest, longest = (select(names, key=lambda name: len(gene_lists[name])) for select in (min, max))
    min_count, max_count = len(gene_lists[shortest]), len(gene_lists[longest])
    is_short = _MIN_TRUNCATED_GENES <= min_count < _MAX_TRUNCATED_FRACTION * max_count
    if is_short and gene_lists[shortest].equals(gene_lists[longest][:min_count]):
        raise InputError(
            f"{shortest}: the file is truncated: it has only the first {min_count:,} of the {max_count:,} genes of "
            f"{longest}. Download or copy it again, or give all files the same genes."
        )
    values = pd.concat([part.values for part in parts], join="inner")
    if 2 * values.shape[1] < min_count:
        examples = "; ".join(f"{name}: {format_name_list(gene_lists[name])}" for name in names[:3])
        raise InputError(f"The bulk files share only {values.shape[1]} genes ({examples}). Use one annotation for all.")
    if len(values) == len(parts) and not values.index.is_unique:
        values.index = pd.Index(derive_names_from_paths(names))
    require_unique_labels(values.index, "sample", format_name_list(names))
    annotations = {key: column for part in parts[::-1] for key, column in part.genes.items() if key != "length"}
    genes = pd.DataFrame({key: column.loc[values.columns] for key, column in annotations.items()}, values.columns)
    if lengths := [part.genes["length"] for part in parts if "length" in part.genes]:
        genes["length"] = pd.concat(lengths, axis="columns").mean(axis="columns")
    unshared = pd.Index(np.concatenate(list(gene_lists.values()))).unique().difference(values.columns)
    dropped = list(dict.fromkeys(record for part in parts for record in part.dropped))
    dropped += [Exclusion("gene", gene, "", "not in every bulk file", "not_shared") for gene in unshared]
    samples = pd.concat([part.samples for part in parts]).set_axis(values.index)
    return Bulk(values, genes, samples, "linear" if len(scales) > 1 else parts[0].scale, dropped)
