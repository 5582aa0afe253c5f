"""`map_bulk`: program scores in bulk studies, and their tests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cellchoir.design.columns import Columns, get_sample_column, to_categorical
from cellchoir.design.contrasts import COMBINED, analyze_contrasts
from cellchoir.design.levels import OrdinalLevels, ReferenceLevels
from cellchoir.design.metadata import join_metadata
from cellchoir.design.options import DesignOptions, SurvivalColumns
from cellchoir.design.specification import Design
from cellchoir.errors import InputError
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.identifiers.genes import merge_duplicate_columns
from cellchoir.identifiers.samples import make_sample_names_unique
from cellchoir.identifiers.sources import name_sources
from cellchoir.io.tables.bulk import Bulk, BulkSource, Scale, read_bulk
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.mapping.composition import FractionSources, compare_with_composition
from cellchoir.mapping.result import (
    BulkMapping,
    PartialScores,
    build_settings,
    collect_design_tables,
    require_tested_terms,
)
from cellchoir.mapping.signatures import ModelSource, SignatureOptions, Signatures, summarize_gene_sets
from cellchoir.mapping.specificity import StudyGenes, compute_specificity
from cellchoir.options import document_parameters, select_options
from cellchoir.progress import track_step
from cellchoir.stats.gene_filter import select_expressed_genes
from cellchoir.stats.tmm import compute_tmm_factors
from cellchoir.stats.weighted_mean import compute_weighted_mean_scores

type BulkSources = BulkSource | Sequence[BulkSource] | Mapping[str, BulkSource]

_MIN_COUNT, _MIN_FRACTION, _MIN_DETECTED_FRACTION = 5, 0.25, 0.1
_TMM_GENE_COUNT = 2000  # A subset that is evenly spaced in abundance gives nearly the same trimmed mean.
_UNTESTABLE = (
    "within any study: a test needs four samples in which it varies after adjustment, from several donors. Each file "
    "is standardized as a separate study: if the files are one study, name it in a column and set study (--study)."
)


@document_parameters
def map_bulk(
    model: ModelSource,
    bulk: BulkSources,
    *,
    metadata: TableSource | None = None,
    covariate: Columns = (),
    donor: str | None = None,
    adjust: Columns = (),
    formula: str | None = None,
    reference_level: ReferenceLevels | None = None,
    ordinal: OrdinalLevels | None = None,
    categorical: Columns = (),
    survival: SurvivalColumns | None = None,
    study: str | None = None,
    fractions: FractionSources | None = None,
    min_loading: float = 0.1,
    min_genes: int = 3,
    gene_map: MappingSource | None = None,
    transcripts: MappingSource | None = None,
    seed: int = 0,
) -> BulkMapping:
    """Score bulk samples for each program, as a whole and by cell type, and test the scores.

    Each gene is centred and scaled within its study, so a score is relative to the other samples of that study.

    Parameters
    ----------
    model
        A fitted model or its directory; or signatures, as GMT or a table of `source`, `target` and optionally `weight`
        and `cell_type`.
    bulk
        Counts, CPM, TPM or logs: a file of genes x samples, or a DataFrame, AnnData or .h5ad file of samples x genes.
        Of several, in a list or by name in a dict, each is a study; files of one sample each are one study together.
    study
        The column that names each sample's study, in place of one study per file.
    fractions
        Cell-type fractions of the same samples, to compare with the scores by silhouette width: a table of samples x
        cell types, a result of `deconvolve` or its directory, or a list of those.

    Returns
    -------
    Scores, high where the factor's score would be high; tests within each study and across them, with
    their confounders and their specificity against random signatures.

    Raises
    ------
    InputError
        If a study has one sample or too few of the genes, or a covariate varies within no study.

    Examples
    --------
    >>> genes = ["ISG15", "MX1", "IFI6", "CD3E", "LYZ", "ACTB"]
    >>> logs = pd.DataFrame([[9, 8, 7, 5, 6, 9], [3, 2, 3, 6, 7, 10]], ["case", "control"], genes) + 0.5
    >>> map_bulk(pd.DataFrame({"source": "interferon", "target": genes[:3]}), logs).scores.round(1).to_dict()
    {'interferon': {'case': 2.2, 'control': -2.2}}
    """
    design_options, options = select_options(DesignOptions, locals()), select_options(SignatureOptions, locals())
    signatures = Signatures.from_source(model, options, read_name_maps(gene_map=gene_map))
    sets = signatures.build_signed_sets()
    with track_step("Reading the bulk"):
        read = partial(read_bulk, transcripts=transcripts, known_genes=signatures.genes, maps=signatures.maps)
        bulks, samples, dropped = _read_studies(name_sources(bulk, "study"), read, study, metadata)
    design = Design.from_samples(samples, design_options)

    scored, genes = {}, {}
    with track_step("Scoring the studies", total=len(bulks)) as advance:
        for name, study_bulk in bulks.items():
            scored[name], genes[name] = _score_study(study_bulk, name, signatures, sets)
            advance(1)
    scores = pd.concat({name: part.scores for name, part in scored.items()}, names=["study", "sample"])
    samples = samples[samples.index.isin(scores.index.get_level_values("sample"))]
    studies = scores.index.to_frame()["study"].droplevel("study")[samples.index]
    signature_table = summarize_gene_sets(sets, scores.columns)
    scores = scores.droplevel("study").loc[samples.index, signature_table.index.rename(None)]

    if library_sizes := [part.values.sum(axis="columns") for part in bulks.values() if part.scale == "counts"]:
        design = design.add_measurements(np.log1p(pd.concat(library_sizes)).to_frame("library size"))
    with track_step("Testing the scores"):
        tables = analyze_contrasts(scores, design, studies, standardize=True)
        require_tested_terms(tests := tables.associations, design, _UNTESTABLE)
        p_specificity = compute_specificity(tests, genes, design, seed) if len(tests) else np.nan
    exclusions = [dropped, *(part.dropped for part in scored.values()), tables.dropped]
    comparison = None
    if fractions is not None:
        comparison = compare_with_composition(scores, signature_table, studies, fractions, design)
        exclusions.append(comparison.dropped)
    settings = {
        "study": study,
        "fractions": fractions is not None,
        "transcripts": transcripts is not None,
        "seed": seed,
    }
    return BulkMapping(
        scores=scores,
        tests=tests.assign(p_specificity=p_specificity),
        design_tables=collect_design_tables(tables),
        silhouettes=comparison.widths if comparison else None,
        silhouette_tests=comparison.tests if comparison else None,
        signatures=signature_table,
        samples=samples,
        sample_studies=studies,
        studies=pd.DataFrame([part.summary for part in scored.values()], pd.Index(list(scored), name="study")),
        dropped=concat_exclusions(*exclusions),
        settings=build_settings(design, signatures) | settings,
    )


def _read_studies(
    sources: dict[str, Any], read: Callable[[Any], Bulk], study: str | None, metadata: TableSource | None
) -> tuple[dict[str, Bulk], pd.DataFrame, pd.DataFrame]:
    """Return the data by study, with unique sample names; the sample metadata; and the exclusions.

    Each source is a study. Sources of one sample each, or all if `study` names a column, are concatenated first.
    """
    bulks = {} if study else {name: read(source) for name, source in sources.items()}
    if study or (len(bulks) > 1 and all(len(bulk.values) == 1 for bulk in bulks.values())):
        bulks = {"all": read(list(sources.values()))}
    for name, renamed in make_sample_names_unique({name: bulk.values.index for name, bulk in bulks.items()}).items():
        bulk = bulks[name]
        bulks[name] = replace(bulk, values=bulk.values.rename(index=renamed), samples=bulk.samples.rename(renamed))
    samples = pd.concat([bulk.samples for bulk in bulks.values()]).rename_axis("sample")
    samples, unused = join_metadata(samples, metadata)
    dropped = [concat_exclusions(bulk.dropped).assign(view=name) for name, bulk in bulks.items()]
    if study:
        labels = to_categorical(get_sample_column(samples, study, option="study"))
        unlabelled = labels.index[labels.isna()]
        if len(unlabelled) == len(labels):
            raise InputError(f"No sample has a value in {study!r}. Set study to the column that names the studies.")
        dropped.append(tabulate_exclusions("sample", unlabelled, f"has no value in {study!r}", "unlabelled"))
        bulks = {str(name): replace(bulks["all"], values=part) for name, part in bulks["all"].values.groupby(labels)}
    if COMBINED in bulks and len(bulks) > 1:
        raise InputError(f"A study is named {COMBINED!r}, which is reserved for the meta-analysis. Rename it.")
    return bulks, samples, concat_exclusions(*dropped, unused)


def _score_study(bulk: Bulk, name: str, signatures: Signatures, sets: pd.DataFrame) -> tuple[PartialScores, StudyGenes]:
    # A failed library would be an outlier in every gene, and shrink all other samples' scores.
    detected_counts = np.count_nonzero(bulk.values.to_numpy(), axis=1)
    is_failed = detected_counts <= _MIN_DETECTED_FRACTION * np.median(detected_counts)
    values = bulk.values[~is_failed] if is_failed.any() else bulk.values
    if len(values) < 2:
        raise InputError(
            f"Study {name!r} has {'only one' if len(values) else 'no'} sample with expression, and a single "
            "bulk sample cannot be scored: each gene is standardized across the samples of its study. "
            "Give it together with other samples from the same platform."
        )
    genes = signatures.align_genes(bulk.genes, name)
    merged = merge_duplicate_columns(values.set_axis(genes.codes, axis="columns"), summed=bulk.scale != "log")
    standardized, gene_indices, means = standardize_genes(np.ascontiguousarray(merged), bulk.scale)
    weights, unused = signatures.build_weights(sets, genes.names[gene_indices], name)
    scores = pd.DataFrame(compute_weighted_mean_scores(standardized, weights.to_numpy()), values.index, weights.columns)
    summary = {"n_samples": len(values), "scale": bulk.scale} | genes.summarize_overlap(weights.index)
    reason = "detects at most a tenth of the study's median number of genes"
    failed = tabulate_exclusions("sample", bulk.values.index[is_failed], reason, "low_depth", view=name)
    keys = genes.keys[gene_indices]
    table = pd.DataFrame(standardized.astype(np.float32), values.index, keys, copy=False)
    return PartialScores(scores, summary, concat_exclusions(failed, unused)), StudyGenes(
        table, means, weights.set_axis(keys)
    )


def standardize_genes(values: np.ndarray, scale: Scale) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the expressed, varying genes of (n_samples, n_genes) as z-scores of logs, their indices and mean logs.

    Counts and linear values are first normalised by TMM, as ln(CPM + 1). No sample may be all zero.
    """
    indices = np.arange(values.shape[1])
    if scale != "log":
        # Standardization would give a gene's counting noise the same variance as any signal.
        if scale == "counts":
            is_expressed = select_expressed_genes(values, min_count=_MIN_COUNT, group_size=_MIN_FRACTION * len(values))
        else:
            is_expressed = (values > 0).mean(axis=0) >= _MIN_FRACTION
        indices = np.flatnonzero(is_expressed)
        values = values.take(indices, axis=1).astype(float, copy=False)
        subset = values.take(np.argsort(values.sum(axis=0))[:: max(1, len(indices) // _TMM_GENE_COUNT)], axis=1)
        totals = subset.sum(axis=1)
        library_sizes = np.where(totals > 0, totals, 1) * (values.sum() / (totals.sum() or 1) or 1)
        values *= 1e6 / (library_sizes * compute_tmm_factors(subset))[:, None]
        np.log1p(values, out=values)  # In place: allocation costs more than the arithmetic.
    else:
        values = values.astype(float)
    values -= (means := values.mean(axis=0))
    sds = np.sqrt(np.einsum("ng,ng->g", values, values) / (len(values) - 1))
    is_varying = sds > 1e-9
    values /= np.where(is_varying, sds, 1)
    return (values if is_varying.all() else values[:, is_varying]), indices[is_varying], means[is_varying]
