"""The layout of an expression table: its orientation, and which columns are samples."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PureWindowsPath

import numpy as np
import pandas as pd

from cellchoir.errors import InputError
from cellchoir.exclusions import Exclusion, ExclusionCode
from cellchoir.identifiers.columns import GENE_ID_COLUMN, SAMPLE_ID_COLUMN, normalize_column_name
from cellchoir.identifiers.genes import is_gene_axis
from cellchoir.identifiers.sources import derive_names_from_paths
from cellchoir.io.tables.annotation_columns import detect_annotation_columns, is_annotation_name
from cellchoir.io.tables.matrix import ParsedMatrix, check_size, parse_matrix
from cellchoir.io.tables.measures import STAR_COLUMNS, Measure, select_measure
from cellchoir.io.tables.sheet import FilePath, open_sheet

_ANNOTATION_REASON = "annotation, not a sample"
_TRANSCRIPT_ID_COLUMNS = {"name", "targetid", "transcriptid"}  # Of Salmon, kallisto and RSEM.


@dataclass
class Expression:
    """Samples x genes as a source gave them, with any duplicate and unusable genes.

    If `is_star`, the rows are the `STAR_COLUMNS` of one sample. `samples` holds the source's sample columns.
    """

    values: pd.DataFrame
    genes: pd.DataFrame
    dropped: list[Exclusion] = field(default_factory=list)
    samples: pd.DataFrame | None = None
    is_counts: bool = False
    is_transcripts: bool = False
    is_star: bool = False

    def drop_genes(self, mask: np.ndarray, reason: str, code: ExclusionCode, kind: str = "gene") -> None:
        """Remove and record the genes in `mask`."""
        if mask.any():
            self.dropped += [Exclusion(kind, gene, "", reason, code) for gene in self.values.columns[mask]]
            self.values, self.genes = self.values.loc[:, ~mask], self.genes[~mask]

    def select_rows(self, indices: list[int], samples: list[str]) -> None:
        """Keep the rows at `indices` under the names `samples`, and record the others as further measures."""
        reason = f"another measure; the values are read from columns such as {self.values.index[indices[0]]!r}"
        self.dropped += [
            Exclusion("column", row, "", reason, "annotation") for row in self.values.index.delete(indices)
        ]
        self.values = self.values.iloc[indices].set_axis(samples)


def read_expression(path: FilePath, known_genes: Collection[str]) -> Expression:
    """Read a table of genes x samples, its transpose, or a long table with a row per gene and sample."""
    sheet = open_sheet(path)
    name, matrix = sheet.name, parse_matrix(sheet)
    if (expression := _pivot_long_table(matrix, name)) is not None:
        return expression
    numbers, ids, annotations = matrix.numbers, matrix.labels.iloc[:, 0], matrix.labels.iloc[:, 1:]
    id_key = normalize_column_name(ids.name)
    dropped = [*matrix.dropped, *(Exclusion("column", c, "", _ANNOTATION_REASON, "annotation") for c in annotations)]
    is_transposed = is_gene_axis(numbers.columns, ids, known_genes)
    if is_transposed is None:
        is_transposed = bool(SAMPLE_ID_COLUMN.fullmatch(id_key)) or numbers.shape[1] > max(len(ids), 5000)
    if is_transposed:
        expression = split_annotation_rows(numbers.set_axis(ids.to_numpy()))
        expression.dropped += dropped
        apply_measure_selection(expression, name, derive_names_from_paths([name])[0])
        return expression

    values = numbers.T.set_axis(ids.to_numpy(), axis="columns")
    expression = Expression(values, annotations.set_axis(values.columns), dropped)
    if ids.isin(["N_unmapped", "N_noFeature"]).any() and len(values) == len(STAR_COLUMNS) and not any(values.index):
        expression.values.index, expression.is_star, expression.is_counts = pd.Index(STAR_COLUMNS), True, True
        return expression
    if values.index.tolist() == [""]:
        expression.values.index = pd.Index(derive_names_from_paths([name]))
    elif apply_measure_selection(expression, name, derive_names_from_paths([name])[0]):
        is_gene_file = "genes" in PureWindowsPath(name).name  # Salmon's quant.genes.sf
        expression.is_transcripts = expression.is_counts and id_key in _TRANSCRIPT_ID_COLUMNS and not is_gene_file
    elif (is_annotation := detect_annotation_columns(numbers, matrix.is_among_annotations, name)).any():
        dropped += [Exclusion("column", c, "", _ANNOTATION_REASON, "annotation") for c in values.index[is_annotation]]
        expression.values = values[~is_annotation]
    samples = expression.values.index.tolist()
    if not all(samples):
        raise InputError(f"{name}: a column of numbers has no name. Start with a row like 'gene, S1, S2'.")
    if all(sample.endswith((".bam", ".sam", ".cram")) for sample in samples):
        expression.values.index = pd.Index(derive_names_from_paths(samples))
    return expression


def split_annotation_rows(values: pd.DataFrame) -> Expression:
    """Separate the rows of samples x genes that describe the genes, such as `Length`."""
    is_annotation = np.array([not label or is_annotation_name(label) for label in values.index], dtype=bool)
    if is_annotation.all() or not is_annotation.any():
        return Expression(values, pd.DataFrame(index=values.columns))
    dropped = [Exclusion("row", label, "", _ANNOTATION_REASON, "annotation") for label in values.index[is_annotation]]
    return Expression(values[~is_annotation], values[is_annotation & ~values.index.duplicated()].T, dropped)


def apply_measure_selection(expression: Expression, name: str, default_sample: str) -> bool:
    """Keep one row per sample, and return whether the rows were measures. A single sample is `default_sample`."""
    values = expression.values
    is_empty = np.isnan(values.to_numpy()[:, :: max(1, values.shape[1] // 500)]).all(axis=1)
    if (selection := select_measure(values.index.tolist(), is_empty, name)) is None:
        return False
    expression.select_rows(selection.indices, [sample or default_sample for sample in selection.samples])
    expression.is_counts = selection.measure == Measure.ESTIMATED_COUNTS
    return True


def _pivot_long_table(matrix: ParsedMatrix, name: str) -> Expression | None:
    """Return the table as samples x genes if it has a row per gene and sample, and otherwise None."""
    numbers, labels = matrix.numbers, matrix.labels
    sample_column, gene_column = (
        next((column for column in labels if pattern.fullmatch(normalize_column_name(column))), None)
        for pattern in (SAMPLE_ID_COLUMN, GENE_ID_COLUMN)
    )
    if sample_column is None or gene_column is None or labels[sample_column].is_unique:
        return None
    (rows, samples), (columns, genes) = (pd.factorize(labels[column]) for column in (sample_column, gene_column))
    if len(samples) > 1 and 1.5 * len(genes) > len(labels):
        return None
    selection = select_measure(numbers.columns.tolist(), numbers.isna().all().to_numpy(), name)
    if numbers.shape[1] > 1 and (selection is None or selection.samples != [""]):
        return None
    check_size((len(samples), len(genes)), name)
    if (is_duplicate := labels.duplicated([sample_column, gene_column])).any():
        gene, sample = labels[is_duplicate].iloc[0][[gene_column, sample_column]]
        raise InputError(f"{name}: gene {gene!r} has several rows for sample {sample!r}. Keep one of them.")
    index = 0 if selection is None else selection.indices[0]
    values = np.full((len(samples), len(genes)), np.nan)
    values[rows, columns] = numbers.iloc[:, index]
    unused = [*labels.columns.difference([sample_column, gene_column]), *numbers.columns.delete(index)]
    dropped = [*matrix.dropped, *(Exclusion("column", c, "", _ANNOTATION_REASON, "annotation") for c in unused)]
    annotations = labels.drop(columns=sample_column).drop_duplicates(gene_column).set_index(gene_column)
    is_counts = selection is not None and selection.measure == Measure.ESTIMATED_COUNTS
    return Expression(pd.DataFrame(values, samples, genes), annotations, dropped, is_counts=is_counts)
