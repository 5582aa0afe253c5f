"""`choir` on labelled data: align once, call the kernels, label the answer."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellchoir.deconvolution.cohort_effects import CalibrationSamples, CohortEffects
from cellchoir.deconvolution.content import Content, resolve_content
from cellchoir.deconvolution.known_composition import KnownComposition
from cellchoir.deconvolution.method import Estimate, Problem
from cellchoir.deconvolution.methods.choir.calibration import Observations, calibrate_fractions, normalize_rows
from cellchoir.deconvolution.methods.choir.cohort import Deconvolver, Settings, SharedError, estimate_shared_error
from cellchoir.deconvolution.methods.choir.intervals import Composition, ErrorModel, compute_intervals
from cellchoir.deconvolution.methods.choir.platform_effects import build_platform
from cellchoir.deconvolution.methods.choir.programs import Programs, align_programs
from cellchoir.deconvolution.methods.choir.saved_effects import CohortFit, label_effects, restore_effects
from cellchoir.deconvolution.normalization import NormalizedBulk, normalize_bulk
from cellchoir.deconvolution.profiles import TypeProfiles
from cellchoir.errors import ConvergenceWarning, InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.progress import track_step
from cellchoir.stats.mixture import MAX_ITERATIONS, TOLERANCE, MixtureFit
from cellchoir.stats.threads import limit_blas_threads

_DEFAULT_SETTINGS, _DEFAULT_ERRORS = Settings(), ErrorModel()


class _SampleFits(NamedTuple):
    fit: MixtureFit
    own_covariance: np.ndarray  # The part of each sample's error that `error` does not hold.
    error: SharedError
    cohort: CohortFit | None
    is_microarray: np.ndarray


class _Fractions(NamedTuple):
    composition: Composition  # Of cells, or of RNA if `content` is None.
    rna: np.ndarray
    content: np.ndarray | None


def estimate_fractions(
    problem: Problem,
    *,
    per_sample: bool = False,
    cohort_effects: CohortEffects | None = None,
    known: KnownComposition | None = None,
    expected: KnownComposition | None = None,
    settings: Settings = _DEFAULT_SETTINGS,
    errors: ErrorModel = _DEFAULT_ERRORS,
) -> Estimate:
    """Estimate each sample's RNA and cell fractions, with intervals, and its scores if there are programs.

    `known` has a row for each sample of known composition; `expected` repeats the mean for each sample that it is of.
    """
    reference, cell_types, content = problem.reference, problem.reference.cell_types, resolve_content(problem)
    profiles, covariates, platform_notes, dropped = build_platform(problem, content)
    samples, bulk = _normalize_samples(problem, profiles, dropped)
    programs, cohort = align_programs(problem, profiles), None
    if cohort_effects is not None:
        cohort = restore_effects(cohort_effects, reference, profiles.genes, len(programs.factors))
        content = cohort.content
    deconvolver = Deconvolver(profiles, covariates, programs.response, settings)
    fits = _fit_samples(deconvolver, bulk, content, cohort, per_sample=per_sample)
    if len(unconverged := samples[~fits.fit.converged]):
        limits = f"{MAX_ITERATIONS} iterations (tolerance {TOLERANCE})"
        message = f"The fit did not converge for {format_name_list(unconverged)} in {limits}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def label_types(values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, samples, cell_types)

    def label_factors(values: np.ndarray) -> pd.DataFrame | None:
        return None if problem.programs is None else pd.DataFrame(values, samples, programs.factors)

    rna, cells = _convert_to_fractions(fits.fit, fits.error.log_bias, profiles, content, programs)
    calibrations = [_attach_estimates(each, label_types(cells), dropped) for each in (known, expected)]
    if cohort_effects is not None:
        calibrations = [calibrations[0] or cohort_effects.known, calibrations[1] or cohort_effects.expected]
    elif fits.cohort is not None:
        cohort_effects = label_effects(fits.cohort, reference, profiles.genes, calibrations)
    fractions, groups = (
        _calibrate_fractions((rna, cells), fits, content, calibrations, errors),
        problem.collinear_groups,
    )
    composition = fractions.composition
    if not per_sample:  # A sample that departs from its cohort, as one with foreign RNA does, is less certain.
        departure = errors.discrepancy * fits.fit.residuals.var(axis=1, keepdims=True)
        composition = composition._replace(discrepancy=composition.discrepancy + departure / len(cell_types))
    lower, upper = compute_intervals(composition, np.vstack([np.eye(len(cell_types)), groups.to_numpy()]))
    variances = np.diagonal(fits.own_covariance + fits.error.covariance, axis1=1, axis2=2)
    variances = variances + errors.type_bias * fits.error.platform_variance[..., None]  # A program's genes shift too.
    notes = [*_describe_content(content, *calibrations), *platform_notes, *programs.notes]
    if array_count := fits.is_microarray.sum():
        notes.append(
            f"Microarray intensities were recognised and quantile-normalized in {array_count:,} of the samples."
        )
    diagnostics = {"residual_scale": fits.fit.scale, "converged": fits.fit.converged, "microarray": fits.is_microarray}
    return Estimate(
        cell_fractions=None if fractions.content is None else label_types(composition.fractions),
        rna_fractions=label_types(fractions.rna),
        content=pd.Series(fractions.content, cell_types, dtype=float),
        content_source=_describe_source(content, *calibrations),
        lower=pd.DataFrame(lower, samples, cell_types.append(groups.index)),
        upper=pd.DataFrame(upper, samples, cell_types.append(groups.index)),
        scores=label_factors(fits.fit.scores),
        score_sd=label_factors(np.sqrt(variances[:, len(cell_types) :].clip(max=1))),
        diagnostics=pd.DataFrame(diagnostics, samples),
        cohort_effects=cohort_effects,
        notes=notes,
        settings=settings._asdict() | errors._asdict() | {"n_genes_fitted": fits.fit.residuals.shape[1]},
        dropped=[*dropped, *programs.dropped],
    )


def _normalize_samples(
    problem: Problem, profiles: TypeProfiles, dropped: list[Exclusion]
) -> tuple[pd.Index, NormalizedBulk]:
    """Return the samples that express a usable gene, and add the others to `dropped`."""
    samples, values = problem.bulk.values.index, problem.bulk.values[profiles.genes].to_numpy()
    if (is_empty := ~values.any(axis=1)).all():
        raise InputError(f"Every sample is zero in the usable genes ({format_name_list(profiles.genes)}).")
    dropped += [
        Exclusion("sample", name, "", "is zero in every usable gene", "no_counts") for name in samples[is_empty]
    ]
    return samples[~is_empty], normalize_bulk(values[~is_empty] if is_empty.any() else values, profiles.cpm)


def _fit_samples(
    deconvolver: Deconvolver, bulk: NormalizedBulk, content: Content, cohort: CohortFit | None, *, per_sample: bool
) -> _SampleFits:
    with track_step("Fitting the samples", total=len(bulk.values)) as advance, limit_blas_threads():
        if per_sample:
            fit = deconvolver.fit_against_reference(bulk, advance)
            error = estimate_shared_error(fit, bulk, deconvolver.settings.shrinkage, pooled=False)
            return _SampleFits(fit, 0 * fit.covariance, error, None, bulk.is_microarray)
        is_microarray = bool(bulk.is_microarray.mean() > 0.5) if cohort is None else cohort.is_microarray
        bulk = bulk._replace(is_microarray=np.full(len(bulk.values), is_microarray))  # A cohort has one platform.
        cohort = cohort or CohortFit(*deconvolver.learn_cohort(bulk), content, is_microarray)
        fit = deconvolver.fit_within_cohort(bulk, cohort.effects, advance)
        return _SampleFits(fit, fit.covariance, cohort.error, cohort, bulk.is_microarray)


def _calibrate_fractions(
    estimates: tuple[np.ndarray, np.ndarray],
    fits: _SampleFits,
    content: Content,
    calibrations: list[CalibrationSamples | None],
    errors: ErrorModel,
) -> _Fractions:
    """Collect the variance components of the RNA and cell fractions `estimates`, and apply any known composition."""
    rna, cells = estimates
    k, platform_variance = cells.shape[1], fits.error.platform_variance[..., None]
    has_cells = content.is_informative or any(calibrations)
    variances = errors.type_bias * platform_variance + has_cells * content.log_sd**2
    shared, own = fits.error.covariance[..., :k, :k] + variances[..., None] * np.eye(k), fits.own_covariance[:, :k, :k]
    discrepancy = np.broadcast_to(errors.discrepancy * platform_variance / k, cells.shape)
    if not any(calibrations):
        composition = Composition(cells if has_cells else rna, own + shared, discrepancy)
        return _Fractions(composition, rna, content.values if has_cells else None)
    shared = shared.reshape(-1, k, k).mean(axis=0)
    known, expected = (each and Observations(*(table.to_numpy() for table in each)) for each in calibrations)
    expected = expected and expected._replace(shares=expected.shares[:1])
    composition, shifts = calibrate_fractions(Composition(cells, own, discrepancy), shared, known, expected)
    # A shift is an error of content as far as content is uncertain, and otherwise one of the RNA fractions.
    factors = np.exp(-shifts * (content.log_sd**2 / np.diag(shared) if content.is_informative else 1))
    rna, values = normalize_rows(rna * composition.fractions / cells * factors), content.values * factors
    return _Fractions(composition, rna, values / values.mean())


def _convert_to_fractions(
    fit: MixtureFit, log_bias: np.ndarray, profiles: TypeProfiles, content: Content, programs: Programs
) -> tuple[np.ndarray, np.ndarray]:
    """Return the RNA fractions and the cell fractions. Programs move both the profiles' totals and the content."""
    shares = fit.shares * np.exp(log_bias)
    rna, cells = shares / profiles.coverage, shares / profiles.coverage / content.values
    if (response := programs.response) is not None:
        cells = cells / np.exp(((fit.scores[:, None] - response.states) * programs.content_slopes).sum(axis=2))
        rna = rna + shares * response.compute_added_rna(profiles.cpm, fit.scores) / 1e6
    return normalize_rows(rna), normalize_rows(cells)


def _attach_estimates(
    given: KnownComposition | None, estimates: pd.DataFrame, dropped: list[Exclusion]
) -> CalibrationSamples | None:
    """Pair the given shares with their samples' estimates, and add the table's exclusions to `dropped`."""
    if given is None:
        return None
    if not len(samples := given.shares.index.intersection(estimates.index)):
        raise InputError(
            f"The samples to calibrate on ({format_name_list(given.shares.index)}) express no usable gene."
        )
    given = given.drop_implausible_remainder(estimates.loc[samples])
    dropped += given.dropped
    return CalibrationSamples(estimates.loc[samples], given.shares.loc[samples], given.membership)


def _describe_source(content: Content, known: CalibrationSamples | None, expected: CalibrationSamples | None) -> str:
    sources = (
        [] if known is None else [f"{len(known.shares):,} sample{'s' * (len(known.shares) > 1)} of known composition"]
    )
    sources += [] if expected is None else ["the expected fractions"]
    if not sources:
        return content.source
    return f"{content.source}, and " * content.is_informative + f"calibrated on {' and '.join(sources)}"


def _describe_content(content: Content, *calibrations: CalibrationSamples | None) -> list[str]:
    memberships = [each.membership for each in calibrations if each is not None]
    if not memberships or content.is_informative:
        return content.notes
    membership = pd.concat(memberships)
    is_resolved = membership[membership.sum(axis="columns") == 1].any()
    names = format_name_list(membership.columns[~is_resolved], 10)
    return [] if is_resolved.all() else [f"Nothing gives the RNA content of {names} singly; their intervals are wide."]
