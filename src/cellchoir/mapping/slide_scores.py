"""Score slides one at a time, so that only one slide's counts are ever in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion, concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.genes import merge_duplicate_columns
from cellchoir.identifiers.labels import match_labels
from cellchoir.io.single_cell.atlas import AtlasOptions
from cellchoir.io.spatial.slides import Slide, SlideFile, iterate_slide_counts
from cellchoir.mapping.result import PartialScores
from cellchoir.mapping.signatures import GeneAlignment, Signatures, get_signature_names
from cellchoir.mapping.specificity import StudyGenes
from cellchoir.programs.scoring import build_weight_matrix
from cellchoir.stats import spot_scores
from cellchoir.stats.neighbours import build_pooling_matrix, estimate_spot_spacing
from cellchoir.stats.spot_scores import CountBlocks, NullMoments
from cellchoir.views.spatial import compute_layout

_PROPORTION_TOLERANCE = 1e-7  # A proportion of 0.1 may have been summed, or stored in single precision.
_MIN_PROPORTION_SD = 0.02  # The slope of a proportion that varies less within slides is shrunk towards zero.
_MIN_MEAN_COUNT = 1


class SlideCounts(NamedTuple):
    """A slide with its counts, and the genes of their columns."""

    slide: Slide
    counts: CountBlocks
    genes: pd.DataFrame
    alignment: GeneAlignment
    dropped: list[Exclusion]

    def merge_genes(self) -> CountBlocks:
        """Return the counts with a column for each gene of the alignment."""
        return [
            spot_scores.merge_columns(block, self.alignment.codes, len(self.alignment.keys)) for block in self.counts
        ]

    def downsample_counts(self, fraction: float, rng: np.random.Generator) -> SlideCounts:
        """Return a copy in which each count is kept with probability `fraction`."""
        blocks = []
        for block in self.counts:
            values = rng.binomial(np.rint(block.data).astype(np.int64), fraction).astype(block.dtype)
            blocks.append(sparse.csr_array((values, block.indices, block.indptr), block.shape, copy=True))
            blocks[-1].eliminate_zeros()
        return self._replace(counts=blocks)


class GeneMoments(NamedTuple):
    """The sums of `compute_gene_sums` over all slides that list each gene, and the mean depth of a spot."""

    sums: pd.DataFrame
    mean_depth: float


@dataclass(frozen=True, eq=False)
class SlideStatistics:
    """What the scores need of a slide once its counts are released.

    Attributes
    ----------
    values
        Spots x signatures: the statistics T or, if `null` is None, the final scores.
    depths, effective_depths
        Each spot's total count, and its N.
    masks
        Spots x the signatures' cell types, with "" for whole spots: whether the spot is scored.
    cell_types
        The cell type of each signature.
    pseudobulks
        The columns of `masks` x genes: the counts summed over the scored spots, if there are terms to test.
    """

    slide: Slide
    values: np.ndarray
    depths: np.ndarray
    effective_depths: np.ndarray
    null: NullMoments | None
    masks: pd.DataFrame
    cell_types: pd.Series
    pseudobulks: pd.DataFrame | None
    summary: dict[str, object]
    dropped: pd.DataFrame


def iterate_counts(files: Sequence[SlideFile], signatures: Signatures, layer: str | None) -> Iterator[SlideCounts]:
    """Yield each slide's counts. Consecutive files with equal genes share one `genes` object."""
    genes, alignment = pd.DataFrame(), None
    for file in files:
        with AtlasOptions(layer=layer).open(file.source) as cells:
            if alignment is None or not cells.var.equals(genes):
                genes, alignment = cells.var, signatures.align_genes(cells.var, file.slides[0].name)
            for slide, counts in iterate_slide_counts(cells, file.slides):
                yield SlideCounts(slide, counts, genes, alignment, cells.dropped)


def compute_gene_moments(slides: Iterator[SlideCounts]) -> GeneMoments:
    """Pool the genes' moments over the slides."""
    sums, total, spot_count = pd.DataFrame(columns=range(4), dtype=float), 0.0, 0
    for data in slides:
        slide_sums = pd.DataFrame(spot_scores.compute_gene_sums(data.merge_genes()), data.alignment.keys)
        sums = sums.add(slide_sums, fill_value=0) if len(sums) else slide_sums
        total += sum(block.data.sum(dtype=float) for block in data.counts)
        spot_count += len(data.slide.rows)
    return GeneMoments(sums, total / spot_count)


@dataclass(frozen=True, eq=False)
class SlideScorer:
    """Scores standardized genes given their `moments`, and log counts without."""

    signatures: Signatures
    moments: GeneMoments | None
    min_proportion: float
    min_depth: float
    keep_pseudobulks: bool

    @cached_property
    def sets(self) -> pd.DataFrame:
        """The signatures, by direction."""
        return self.signatures.build_directed_sets()

    def compute_statistics(self, data: SlideCounts) -> SlideStatistics:
        """Reduce a slide's counts to a statistic for each spot and signature."""
        slide, counts, alignment = data.slide, data.merge_genes(), data.alignment
        proportions = _match_proportions(slide, self.signatures)
        sets = self.sets[self.sets["cell_type"].isin(proportions.columns)]
        depths = np.concatenate([block.sum(axis=1, dtype=float) for block in counts])
        sums = (
            self.moments.sums.loc[alignment.keys].to_numpy() if self.moments else spot_scores.compute_gene_sums(counts)
        )
        # Undetected genes are omitted, so the scores do not depend on how many of them a file lists.
        is_detected = sums[:, 1] > 0
        weights, unused = self.signatures.build_weights(sets, alignment.names.where(is_detected, ""), slide.name)
        if self.moments:
            typical_depth = max(self.moments.mean_depth, self.min_depth)
            values, effective_depths, null = spot_scores.compute_statistics(
                counts, weights.to_numpy(), sums, typical_depth
            )
        else:
            values = spot_scores.compute_log_scores(counts, weights.to_numpy(), is_detected)
            effective_depths, null = depths, None

        masks = (proportions >= self.min_proportion - _PROPORTION_TOLERANCE) & (depths > 0)[:, None]
        pseudobulks = None
        if self.keep_pseudobulks:
            totals = spot_scores.sum_selected_spots(counts, masks.to_numpy())
            pseudobulks = pd.DataFrame(totals, alignment.keys, masks.columns).T
        is_missing = proportions.isna().any(axis="columns").to_numpy() & (depths > 0)
        absent = [name for name in self.signatures.cell_types if name not in proportions]
        dropped = concat_exclusions(
            data.dropped,
            unused,
            tabulate_exclusions("spot", slide.obs.index[depths == 0], "has no counts", "no_counts"),
            tabulate_exclusions("spot", slide.obs.index[is_missing], "lacks a proportion", "missing_values"),
            tabulate_exclusions("cell type", absent, "has signatures but no proportions", "unmatched"),
        )
        return SlideStatistics(
            slide=slide,
            values=values,
            depths=depths,
            effective_depths=effective_depths,
            null=null,
            masks=masks,
            cell_types=sets.groupby("source")["cell_type"].first()[weights.columns].rename_axis(None),
            pseudobulks=pseudobulks,
            summary=alignment.summarize_overlap(weights.index[is_detected]),
            dropped=dropped.assign(view=slide.name),
        )

    def convert_to_scores(self, slides: Sequence[SlideStatistics]) -> Iterator[PartialScores]:
        """Overwrite each slide's statistics with its scores, NaN where a spot is not scored."""
        regression = _regress_on_proportions(slides) if self.moments and self.signatures.cell_types else None
        for data in slides:
            positions, aspect = compute_layout(data.slide)
            spacing, pool_sizes = estimate_spot_spacing(positions), [np.ones(0)]
            for cell_type, mask in data.masks.items():
                rows, columns = np.flatnonzero(mask), np.flatnonzero(data.cell_types == cell_type)
                scores = data.values[np.ix_(rows, columns)]
                if data.null is not None and scores.size:
                    null, depths = data.null.select_signatures(columns), data.effective_depths[rows]
                    rates = null.rate + (
                        regression.predict_rates(data, rows, columns) if regression and cell_type else 0
                    )
                    pool = build_pooling_matrix(positions[rows], data.depths[rows], self.min_depth, spacing)
                    pool_sizes.append(pool.sum(axis=1))
                    # This factor gives a weighted sum of counts the variance of a single count with the same mean.
                    pool = sparse.diags_array((pool @ depths) / (pool.power(2) @ depths)) @ pool
                    expected = pool @ (depths[:, None] * np.maximum(rates, 0))
                    scores = spot_scores.compute_z_scores(pool @ scores, expected, pool @ depths, null)
                data.values[:, columns] = np.nan
                data.values[np.ix_(rows, columns)] = scores
            sizes = np.concatenate(pool_sizes)
            summary = {
                "sample": data.slide.sample,
                "n_spots": len(positions),
                "median_counts": float(np.median(data.depths)),
                "spacing": spacing,
                **data.summary,
                "aspect": aspect,
                "pool_size": float(np.median(sizes)) if len(sizes) else 1.0,
            }
            table = pd.DataFrame(data.values, data.slide.obs.index, data.cell_types.index, copy=False)
            yield PartialScores(table, summary, data.dropped)

    def iterate_pseudobulks(self, slides: Sequence[SlideStatistics]) -> Iterator[StudyGenes]:
        """Yield, for each cell type, the slides' standardized pseudobulks on the genes that all of them list."""
        for cell_type, sets in self.sets.groupby("cell_type", sort=False):
            tables = {data.slide.name: data.pseudobulks for data in slides if data.pseudobulks is not None}
            rows = {name: table.loc[cell_type] for name, table in tables.items() if cell_type in table.index}
            counts = pd.DataFrame({name: row for name, row in rows.items() if row.any()}).dropna().T
            if counts.empty:
                continue
            counts = counts.loc[:, counts.mean() >= _MIN_MEAN_COUNT]
            # The square root stabilizes counting noise and, unlike a log, is nearly unbiased in a shallow slide.
            roots = np.sqrt(counts.div(counts.sum(axis="columns").clip(lower=1), axis="index"))
            roots = roots.loc[:, roots.std() > 0]
            weights = build_weight_matrix(sets, get_signature_names(roots.columns)).set_axis(roots.columns)
            if weights.size:
                yield StudyGenes((roots - roots.mean()) / roots.std(), roots.mean().to_numpy(), weights)


class _ProportionRegression(NamedTuple):
    """The linear dependence of the signatures' rates T / N on the spots' proportions."""

    centre: pd.Series  # The mean proportions.
    slopes: pd.DataFrame  # Cell types x signatures.

    def predict_rates(self, data: SlideStatistics, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the expected deviation from the mean rate."""
        deviations = _get_proportions(data.slide, self.centre.index, rows) - self.centre.to_numpy()
        return np.asarray(deviations @ self.slopes[data.cell_types.index[columns]].to_numpy())


def _regress_on_proportions(slides: Sequence[SlideStatistics]) -> _ProportionRegression:
    """Fit slopes shared by the slides, each with its own intercept, so that their differences are not absorbed."""
    cell_types = pd.Index(
        dict.fromkeys(name for data in slides for name in getattr(data.slide.proportions, "columns", ()))
    )
    signatures = pd.Index(dict.fromkeys(name for data in slides for name in data.cell_types.index))
    grams, products = (
        np.zeros((len(signatures), len(cell_types), len(cell_types))),
        np.zeros((len(signatures), len(cell_types))),
    )
    sums, total = np.zeros(len(cell_types)), 1e-9
    for data in slides:
        x = _get_proportions(data.slide, cell_types, slice(None))
        weights = np.minimum(data.depths, spot_scores.FULL_WEIGHT_DEPTH) * x.any(axis=1)
        sums, total = sums + weights @ x, total + weights.sum()
        x -= weights @ x / max(weights.sum(), 1e-9)
        indices = signatures.get_indexer(data.cell_types.index)
        grams[indices] += x.T @ (weights[:, None] * x) + (weights.sum() + 1) * _MIN_PROPORTION_SD**2 * np.eye(
            len(cell_types)
        )
        products[indices] += data.values.T @ (x * (weights / data.effective_depths.clip(1e-9))[:, None]).astype(
            np.float32
        )
    slopes = np.linalg.solve(grams, products[..., None])[..., 0].T
    return _ProportionRegression(pd.Series(sums / total, cell_types), pd.DataFrame(slopes, cell_types, signatures))


def _get_proportions(slide: Slide, cell_types: pd.Index, rows: np.ndarray | slice) -> np.ndarray:
    table = pd.DataFrame(slide.proportions, slide.obs.index) if slide.proportions is None else slide.proportions
    return np.asarray(np.nan_to_num(table.iloc[rows].reindex(columns=cell_types).to_numpy(dtype=float)))


def _match_proportions(slide: Slide, signatures: Signatures) -> pd.DataFrame:
    """Return a slide's proportions under the signatures' labels, merged types summed; "" labels the whole spot."""
    whole = pd.DataFrame({"": 1.0}, range(len(slide.rows)))
    if slide.proportions is None or not signatures.cell_types:
        return whole
    matches = match_labels(signatures.cell_types, slide.proportions.columns, maps=signatures.maps)
    if not matches:
        raise InputError(
            f"No cell type of {slide.name!r} ({format_name_list(slide.proportions, 12)}) matches the signatures' "
            f"({format_name_list(signatures.cell_types, 12)}). Translate the former with label_map (--label-map)."
        )
    proportions = slide.proportions[list(matches)].rename(columns=matches).reset_index(drop=True)
    return whole.join(merge_duplicate_columns(proportions, summed=True))
