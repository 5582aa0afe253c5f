"""`benchmark`: score every method against known cell fractions."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from cellchoir.deconvolution.benchmark import trials
from cellchoir.deconvolution.benchmark.folds import assign_folds, get_sample_donors, iterate_folds, sum_samples
from cellchoir.deconvolution.benchmark.result import BASELINE, Benchmark
from cellchoir.deconvolution.benchmark.truth import read_truth
from cellchoir.deconvolution.method import METHODS, ContentSource, ProblemOptions, find_method
from cellchoir.deconvolution.signature_table import CELL_TYPE_COLUMN, is_signature_table, read_signature_table
from cellchoir.design.donors import find_donor_column
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions
from cellchoir.identifiers.sources import ensure_list
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource, Cells
from cellchoir.io.tables.bulk import BulkSource
from cellchoir.io.tables.mappings import MappingSource
from cellchoir.io.tables.samples import TableSource
from cellchoir.io.tables.sheet import FilePath
from cellchoir.options import document_parameters, select_options
from cellchoir.results.run_record import DirectoryPath
from cellchoir.weights.result import CellWeights


@document_parameters
def benchmark(
    reference: AtlasSource | TableSource,
    *,
    cell_type: str | None = None,
    donor: str | None = None,
    atlas: AtlasSource | None = None,
    sample: str | None = None,
    bulk: BulkSource | Sequence[FilePath] | None = None,
    truth: TableSource | None = None,
    method: str | Sequence[str] | None = None,
    weights: CellWeights | DirectoryPath | None = None,
    content: ContentSource | None = None,
    folds: int = 10,
    gene_lengths: TableSource | pd.Series | None = None,
    gene_map: MappingSource | None = None,
    label_map: MappingSource | None = None,
    layer: str | None = None,
    labels: TableSource | None = None,
    transcripts: MappingSource | None = None,
    seed: int = 0,
) -> Benchmark:
    """Find which deconvolution method to trust, on an atlas's own samples or on bulk of known composition.

    Parameters
    ----------
    reference, cell_type, donor
        As in `deconvolve`. `donor` defaults to a column with a name such as "donor" or "patient", or else to `sample`.
    atlas, sample
        Cells, often the reference itself, and the column of their samples. Each sample is summed into a bulk whose
        truth is its cell counts, and is scored with a reference that lacks its donor.
    bulk, truth
        Instead of `atlas`: real bulk, and its cell fractions as samples x types. A sample that is named after a donor
        of the reference is scored without that donor.
    method
        One name or several. By default, every method that the inputs allow.
    weights
        Passed to every method. The samples that calibrated them are not scored.
    content
        As in `deconvolve`. A method that returns no cell fractions is scored by its RNA fractions.
    folds
        Donors are held out one at a time, or in this many random sets if there are more.
    label_map
        From the reference's types to the truth's or atlas's, or the reverse. Types that map to one label are summed.
    layer, labels
        As in `deconvolve`. `layer` applies to the atlas too, and `labels` does if the atlas is the reference.

    Returns
    -------
    Each method's errors, correlations, coverage, time and failures, beside the trivial baseline.

    Raises
    ------
    InputError
        If the inputs are incomplete or share no labels, or a method that was asked for by name cannot use them.

    Examples
    --------
    >>> import cellchoir as cc
    >>> data = cc.simulate.simulate_mixtures()
    >>> result = cc.benchmark(data.reference, cell_type="cell_type", bulk=data.bulk, truth=data.cell_fractions)
    >>> (result.metrics["rmse"] < 0.03)[["choir", "music", "trivial"]].tolist()
    [True, True, False]
    """
    atlas_options, options = select_options(AtlasOptions, locals()), select_options(ProblemOptions, locals())
    is_given = [value is not None for value in (atlas, sample, bulk, truth)]
    if is_given not in ([True, True, False, False], [False, False, True, True]):
        raise InputError("Give either atlas and sample (--atlas, --sample), or bulk and truth (--bulk, --truth).")
    if content is not None and weights is not None:
        raise InputError("content replaces weights. Give only one of them.")
    if folds < 2:
        raise InputError(f"folds is {folds}, which would hold out every donor at once. Set it to 2 or more.")
    requested = list(dict.fromkeys([method] if isinstance(method, str) else method or ()))
    for name in requested:
        find_method(name, {}, has_weights=weights is not None)

    is_signature = is_signature_table(reference)
    if cell_type is None and (atlas is not None or not is_signature):
        raise InputError("Set cell_type (--cell-type) to the column of obs that names each cell's type.")
    if is_signature_table(reference):
        opened = AtlasOptions().open(read_signature_table(reference))
        options = replace(options, cell_type=CELL_TYPE_COLUMN, donor=None)
    else:
        opened = atlas_options.open(reference)

    with opened as cells:
        cells.get_labels(options.cell_type, option="cell_type")
        if donor is None:
            donor = find_donor_column(cells.obs) or (sample if sample in cells.obs else None)
            options = replace(options, donor=donor)
        methods, skipped = _choose_methods(requested, cells, options.donor, has_weights=weights is not None)
        donors, dropped = None, concat_exclusions()
        if atlas is not None and sample is not None and cell_type is not None:
            # Barcodes recur between experiments, so one atlas's labels must not reach another's cells.
            own_labels = labels if is_signature or _identify_source(atlas) == _identify_source(reference) else None
            with replace(atlas_options, labels=own_labels).open(atlas) as scored:
                donors = get_sample_donors(scored, cells, sample=sample, donor=donor)
                bulk, truth, dropped = sum_samples(scored, sample=sample, cell_type=cell_type)
        assert bulk is not None and truth is not None  # noqa: PT018
        maps, options = options.maps, replace(options, label_map=None)  # The label map is the truth's.
        problem = options.build_problem(cells, options.read_bulk(cells, bulk))
        known = read_truth(truth, problem, maps)
        samples = known.values.index
        donors = samples.to_series() if donors is None else donors[samples]
        donor_folds = assign_folds(donors, problem.reference.groups["donor"], folds, np.random.default_rng(seed))
        results = trials.run_trials(methods, iterate_folds(problem, donors, donor_folds), len(samples))

    attempts = {name: trials.score_trial(trial, known) for name, trial in results.items()}
    attempts[BASELINE] = trials.score_baseline(known.values, donors)
    scores = {name: score for name, score in attempts.items() if score is not None}
    by_type, estimates = trials.build_long_tables(scores)
    settings = {"test": "bulk" if atlas is None else "atlas", "method": methods, "sample": sample, "folds": folds}
    settings |= {"held_out_donors": len(donor_folds), "content": content is not None}
    notes = _describe_design(donor, donor_folds, is_atlas=atlas is not None)
    if rna_methods := [name for name, trial in results.items() if trial.has_rna_fractions]:
        notes.insert(
            0,
            f"RNA content is unknown, so the RNA fractions of {format_name_list(rna_methods)} were scored. Give "
            "content or weights to score cell fractions.",
        )
    return Benchmark(
        metrics=trials.build_metrics_table(scores, results, skipped, len(samples)),
        by_type=by_type,
        estimates=estimates,
        notes=[*notes, problem.bulk.overlap],
        dropped=concat_exclusions(problem.dropped, dropped, known.dropped),
        settings=options.to_settings(problem, atlas_options) | maps.to_settings() | settings,
    )


def _identify_source(source: AtlasSource | TableSource) -> list[Path | int]:
    return [Path(part).resolve() if isinstance(part, str | os.PathLike) else id(part) for part in ensure_list(source)]


def _choose_methods(
    requested: list[str], cells: Cells, donor: str | None, *, has_weights: bool
) -> tuple[list[str], dict[str, str]]:
    """Return the methods to run, and why the others cannot be."""
    n_donors = None if donor is None else len(cells.get_labels(donor, option="donor").categories)
    names = requested or [name for name, entry in METHODS.items() if has_weights or not entry.needs_weights]
    requirements = {name: text for name in names if (text := METHODS[name].describe_unmet_requirement(cells, n_donors))}
    if requested and requirements:
        raise InputError(
            " ".join(f"Method {name!r} {text}, or leave the method out." for name, text in requirements.items())
        )
    skipped = {name: f"It {text}." for name, text in requirements.items()}
    return [name for name in names if name not in skipped], skipped


def _describe_design(donor: str | None, folds: pd.Series, *, is_atlas: bool) -> list[str]:
    design = f"Each of {len(folds)} donors (column {donor!r}) was left out of the reference that scored its samples."
    if not is_atlas:
        return [] if folds.empty else [design]
    if folds.empty:
        design = "No donor of the atlas is named in the reference, so the two were taken as independent."
    return [design, "The bulks are sums of cells, so expect larger errors on real bulk, which is another platform."]
