"""`map_spatial`: where in the tissue each cell type runs each program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from cellchoir.aggregation.reference import Reference, build_reference
from cellchoir.deconvolution.spots.estimate import AlignedReference, align_reference, deconvolve_spots
from cellchoir.design.columns import Columns
from cellchoir.design.contrasts import analyze_contrasts, format_contrast_name
from cellchoir.design.levels import OrdinalLevels, ReferenceLevels
from cellchoir.design.metadata import extract_sample_columns, join_metadata
from cellchoir.design.options import DesignOptions, SurvivalColumns
from cellchoir.design.specification import Design
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion, concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.maps import NameMaps
from cellchoir.identifiers.samples import match_samples
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource
from cellchoir.io.spatial.slides import Slide, SlideOptions, SlideSources, read_slides
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource, read_sample_table
from cellchoir.mapping.result import (
    PartialScores,
    SpatialMapping,
    build_settings,
    collect_design_tables,
    pivot_relative_areas,
    require_tested_terms,
)
from cellchoir.mapping.signatures import ModelSource, SignatureOptions, Signatures, summarize_gene_sets
from cellchoir.mapping.slide_scores import (
    SlideCounts,
    SlideScorer,
    SlideStatistics,
    compute_gene_moments,
    iterate_counts,
)
from cellchoir.mapping.specificity import compute_specificity
from cellchoir.options import document_parameters, select_options
from cellchoir.progress import track_step
from cellchoir.stats.multiple_testing import SIGNIFICANCE_LEVEL
from cellchoir.views.spatial import build_dependency_views, check_radius, compute_layout

_MIN_SLIDES = 4
_UNTESTABLE = (
    f"between slides: a test needs {_MIN_SLIDES} slides with a cell type, and several donors or samples in a group. "
    "Omit it, or set donor to 'none' if all slides are independent."
)


@dataclass(frozen=True, kw_only=True)
class _SpatialOptions:
    min_proportion: float
    min_score: float
    min_depth: float
    scale_genes: bool
    smoothing: bool
    radius: float
    layer: str | None
    seed: int

    def __post_init__(self) -> None:
        if not 0 <= self.min_proportion <= 1:
            raise InputError(f"min_proportion is {self.min_proportion:g}. Give a fraction from 0 to 1, such as 0.1.")
        if not np.isfinite(self.min_score):
            raise InputError(f"min_score is {self.min_score}. Give a finite threshold for active spots, such as 2.")
        if not 0 <= self.min_depth < np.inf:
            raise InputError(f"min_depth is {self.min_depth:g}. Give a number of counts, or 0 to score spots alone.")
        check_radius(self.radius)


@document_parameters
def map_spatial(
    model: ModelSource,
    slides: SlideSources,
    *,
    proportions: str | None = None,
    reference: AtlasSource | None = None,
    cell_type: str | None = None,
    labels: TableSource | None = None,
    smoothing: bool = True,
    sample: str | None = None,
    metadata: TableSource | None = None,
    covariate: Columns = (),
    donor: str | None = None,
    adjust: Columns = (),
    formula: str | None = None,
    reference_level: ReferenceLevels | None = None,
    ordinal: OrdinalLevels | None = None,
    categorical: Columns = (),
    survival: SurvivalColumns | None = None,
    min_proportion: float = 0.1,
    min_score: float = 2.0,
    min_depth: float = 1000,
    scale_genes: bool = True,
    min_loading: float = 0.1,
    min_genes: int = 3,
    radius: float = 5,
    coordinates: str = "spatial",
    layer: str | None = None,
    gene_map: MappingSource | None = None,
    label_map: MappingSource | None = None,
    seed: int = 0,
) -> SpatialMapping:
    """Score each spot for each cell type's signatures, and compare their active areas between slides.

    Parameters
    ----------
    model
        A fitted model or its directory; or signatures, as GMT or a table of `source`, `target` and optionally `weight`
        and `cell_type`. A signature without a cell type is scored in every spot.
    slides
        Raw counts in AnnData objects, .h5ad files, Space Ranger or Xenium output directories, or AnnData or
        SpatialData Zarr stores: one, a list, or a dict by name. They are read one at a time.
    proportions
        The key in `obsm` of a DataFrame of spots x cell types. Abundances and percentages are normalised.
    reference, cell_type, labels
        In place of `proportions`: an atlas to deconvolve the spots with; its column of cell types, by default the
        model's; and a table of barcodes whose columns are added to its `obs`.
    smoothing
        With `reference`, let neighbouring spots inform a spot's proportions, as far as they predict each other.
    sample
        The column of `obs` that names each spot's sample, and so splits a source into slides. By default `sample` or
        `library_id`, or else each source is one sample.
    metadata, covariate
        A table with a row per slide or per sample, and the columns of it or of `obs` to test the areas against.
    donor
        The column of donors, or "none". By default a detected one, or else the sample.
    min_proportion, min_score
        A cell type is scored where it has at least this fraction of a spot, and is active where it scores above this.
    min_depth
        A spot with fewer counts is scored together with its nearest scored neighbours, up to this many counts.
    scale_genes
        Compare each gene with its mean over the spots of all the slides, allowing for each spot's depth and
        composition. False scores each spot's log counts alone, as the paper does: a slide's scores then do not depend
        on the others, but any set of highly expressed genes is active nearly everywhere.
    radius
        The radius of the wider neighbourhood in `spatial_views`, in spots.
    coordinates
        The key in `obsm` of the spots' x and y.

    Returns
    -------
    Scores by spot, active areas by slide, their tests, and the spatial views.

    Raises
    ------
    InputError
        If cell types have signatures but no proportions, or too few genes or no cell types are shared.

    Examples
    --------
    >>> import cellchoir as cc
    >>> data = cc.simulate.simulate_slides(n_slides=2)
    >>> result = cc.map_spatial(data.signatures, data.slides, proportions="proportions")
    >>> result.relative_areas["Program1:B:positive"].idxmax()
    'S002'
    """
    options, slide_options = select_options(_SpatialOptions, locals()), select_options(SlideOptions, locals())
    maps = read_name_maps(gene_map=gene_map, label_map=label_map)
    signatures = Signatures.from_source(model, select_options(SignatureOptions, locals()), maps)
    if proportions is not None and reference is not None:
        raise InputError("Both proportions and reference are set. Give one: the slides' own proportions, or an atlas.")
    if proportions is None and reference is None and signatures.cell_types:
        raise InputError(
            f"The signatures of {format_name_list(signatures.cell_types)} need cell-type proportions. Give their key "
            "in obsm (--proportions), or an atlas to estimate them from (--reference)."
        )
    files = read_slides(slides, slide_options)
    names = [slide.name for file in files for slide in file.slides]
    design, unused = _build_design(
        [s for file in files for s in file.slides], metadata, select_options(DesignOptions, locals())
    )
    deconvolver = None
    if reference is not None:
        cell_type = cell_type or signatures.cell_type_column
        with AtlasOptions(labels=labels, gene_map=gene_map).open(reference) as cells:
            deconvolver = _Deconvolver(build_reference(cells, cell_type=cell_type), maps, smoothing)
    moments = compute_gene_moments(iterate_counts(files, signatures, layer)) if scale_genes else None
    scorer = SlideScorer(signatures, moments, min_proportion, min_depth, design.options.has_terms)
    by_name, view_slides = {}, {}
    with track_step("Scoring the slides", total=len(names)) as advance:
        for data in iterate_counts(files, signatures, layer):
            slide, view_slides[data.slide.name] = (
                deconvolver.deconvolve_slide(data) if deconvolver else (data.slide,) * 2
            )
            by_name[slide.name] = scorer.compute_statistics(data._replace(slide=slide))
            del data  # Releases the counts before the next slide is read.
            advance(1)
    statistics = [by_name[name] for name in names]
    scored = dict(zip(names, scorer.convert_to_scores(statistics), strict=True))

    scores = pd.concat({name: part.scores for name, part in scored.items()}, names=["slide", "spot"])
    signature_table = summarize_gene_sets(scorer.sets, scores.columns)
    scores = scores.reindex(columns=signature_table.index.rename(None))
    areas = _compute_active_areas(scored, signature_table, min_score)
    summaries = pd.DataFrame([part.summary for part in scored.values()], design.samples.index)
    with track_step("Comparing the slides"):
        depths, studies = np.log1p(summaries["median_counts"]).to_frame("spot depth"), pd.Series("", summaries.index)
        depth_tests = analyze_contrasts(depths, design, studies, standardize=False).associations
        depth_tests = depth_tests[depth_tests["p_value"] < SIGNIFICANCE_LEVEL]
        tested_areas, tested_design = areas, design.add_measurements(depths)
        if len(depth_tests):  # A real program is detected in more spots of a deeper slide.
            downsampled = _score_at_common_depth(iterate_counts(files, signatures, layer), statistics, scorer, seed)
            tested_areas, tested_design = _compute_active_areas(downsampled, signature_table, min_score), design
            areas["downsampled_area"] = tested_areas["relative_area"]
        tables = analyze_contrasts(pivot_relative_areas(tested_areas), tested_design, studies, standardize=False)
        require_tested_terms(tests := tables.associations, design, _UNTESTABLE)
        p_specificity = pd.Series(np.nan, tests.index)
        for genes in scorer.iterate_pseudobulks(statistics):
            p_specificity = p_specificity.fillna(compute_specificity(tests, {"": genes}, design, seed))
        views = build_dependency_views([view_slides[name] for name in names], radius)
    done = {data.slide.name: data.slide for data in statistics}
    fractions = {name: slide.proportions for name, slide in done.items() if slide.proportions is not None}
    images = {name: image for name, slide in done.items() if (image := slide.read_image()) is not None}
    dropped = [file.dropped for file in files] + [part.dropped for part in scored.values()]
    settings = {"reference": reference is not None, "cell_type": cell_type, "labels": labels is not None}
    return SpatialMapping(
        scores=scores,
        positions=pd.DataFrame(np.vstack([slide.positions for slide in done.values()]), scores.index, ["x", "y"]),
        proportions=pd.concat(fractions, names=["slide", "spot"]) if fractions else None,
        areas=areas,
        tests=tests.drop(columns=["study", "heterogeneity"]).assign(p_specificity=p_specificity),
        design_tables={
            name: t.drop(columns="study", errors="ignore") for name, t in collect_design_tables(tables).items()
        },
        confounded=[format_contrast_name(test) for _, test in depth_tests.iterrows()],
        views=views,
        signatures=signature_table,
        slides=summaries,
        metadata=design.samples,
        images={name: image.pixels for name, image in images.items()},
        image_transforms={name: image.transform for name, image in images.items()},
        notes=deconvolver.describe_estimates() if deconvolver else [],
        dropped=concat_exclusions(
            *dropped, unused, tables.dropped, deconvolver.list_exclusions() if deconvolver else []
        ),
        settings=build_settings(design, signatures) | vars(options) | vars(slide_options) | settings,
    )


@dataclass(eq=False)
class _Deconvolver:
    """Deconvolves slides with one reference, which is aligned again only when the genes change."""

    reference: Reference
    maps: NameMaps
    smoothing: bool
    genes: pd.DataFrame | None = None
    alignments: list[AlignedReference] = field(default_factory=list)

    def deconvolve_slide(self, data: SlideCounts) -> tuple[Slide, Slide]:
        """Return the slide with its proportions, and with unsmoothed ones, which have no induced autocorrelation."""
        slide = data.slide
        if data.genes is not self.genes:
            self.genes = data.genes
            self.alignments.append(align_reference(self.reference, data.genes, maps=self.maps, name=slide.name))
        aligned, positions = self.alignments[-1], compute_layout(slide)[0]
        proportions = deconvolve_spots(data.counts, positions, aligned, smoothing=self.smoothing, name=slide.name)
        smoothed, independent = (pd.DataFrame(p, slide.obs.index, aligned.cell_types, copy=False) for p in proportions)
        return replace(slide, proportions=smoothed), replace(slide, proportions=independent)

    def describe_estimates(self) -> list[str]:
        """Say if the proportions are of RNA, and how the reference matched the slide with the fewest usable genes."""
        aligned = min(self.alignments, key=lambda aligned: len(aligned.profiles.rates))
        note = f"The proportions are fractions of RNA, not of cells: RNA content is {aligned.content.source}."
        return [aligned.summary] if aligned.content.is_informative else [note, aligned.summary]

    def list_exclusions(self) -> list[Exclusion]:
        """List what was omitted from the reference."""
        records = [*self.reference.dropped, *(record for aligned in self.alignments for record in aligned.dropped)]
        return [record._replace(view="reference") for record in dict.fromkeys(records)]


def _build_design(
    slides: Sequence[Slide], metadata: TableSource | None, options: DesignOptions
) -> tuple[Design, pd.DataFrame]:
    """Return the design over slides, and the metadata exclusions. By default, slides of one sample are dependent."""
    if options.has_terms and len(slides) < _MIN_SLIDES:
        raise InputError(
            f"A test compares whole slides, since the spots of one are not independent, and needs {_MIN_SLIDES} or "
            f"more; there are {len(slides)}. Omit covariate (--covariate)."
        )
    names, samples = pd.Index([slide.name for slide in slides], name="slide"), [slide.sample for slide in slides]
    spot_slides = pd.Categorical(names.repeat([len(slide.obs) for slide in slides]), names)
    table, varying = extract_sample_columns(pd.concat([slide.obs for slide in slides]), spot_slides)
    if metadata is not None and samples != list(names):
        rows = read_sample_table(metadata, known=[*names, *samples])
        matches = match_samples(samples, rows.index)
        if pd.Index(samples).isin(matches.values()).sum() > len(match_samples(names, rows.index)):
            rows = rows.rename(index=matches)
            by_slide = rows.reindex(samples).set_axis(names)[pd.Index(samples).isin(rows.index)]
            metadata = pd.concat([by_slide, rows[~rows.index.isin([*samples, *names])]])
    table, unused = join_metadata(table.set_axis(names).assign(sample=samples), metadata)
    dropped = tabulate_exclusions("column", varying, "varies", "varies_within_sample")
    design = Design.from_samples(table, options, dropped=dropped)
    if design.donors is None and options.donor is None and not table["sample"].is_unique:
        design = replace(design, donors=table["sample"])
    return design, unused


def _score_at_common_depth(
    counts: Iterator[SlideCounts], statistics: Sequence[SlideStatistics], scorer: SlideScorer, seed: int
) -> dict[str, PartialScores]:
    """Score the slides again, each downsampled to the lowest median depth. Their proportions are reused."""
    slides = {data.slide.name: data.slide for data in statistics}
    medians = {data.slide.name: np.median(data.depths[data.depths > 0]) for data in statistics if data.depths.any()}
    target, rng, by_name = min(medians.values()), np.random.default_rng(seed), {}
    scorer = replace(scorer, keep_pseudobulks=False)
    for data in counts:
        name = data.slide.name
        data = data._replace(slide=slides[name]).downsample_counts(target / medians.get(name, target), rng)
        by_name[name] = scorer.compute_statistics(data)
        del data  # Releases the counts before the next slide is read.
    return dict(zip(slides, scorer.convert_to_scores([by_name[name] for name in slides]), strict=True))


def _compute_active_areas(
    scored: Mapping[str, PartialScores], signatures: pd.DataFrame, min_score: float
) -> pd.DataFrame:
    """Return a row per slide and signature."""
    tables = {}
    for slide, part in scored.items():
        values = part.scores.to_numpy()
        is_scored = ~np.isnan(values)
        counts = {"n_spots": is_scored.sum(axis=0), "n_active": (values > min_score).sum(axis=0)}
        totals = pd.Series(values.sum(axis=0, dtype=float, where=is_scored), part.scores.columns)
        table = signatures.drop(columns="n_genes").join(
            pd.DataFrame(counts, totals.index).reindex(signatures.index, fill_value=0)
        )
        spot_counts = table["n_spots"].where(table["n_spots"] > 0)
        tables[slide] = table.assign(relative_area=table["n_active"] / spot_counts, mean_score=totals / spot_counts)
    return pd.concat(tables, names=["slide", "signature"]).reset_index()
