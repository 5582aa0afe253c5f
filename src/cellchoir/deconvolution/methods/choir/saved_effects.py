"""Conversion between the arrays of a cohort's fit and its labelled, saved effects."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cellchoir.aggregation.reference import Reference
from cellchoir.deconvolution.cohort_effects import CalibrationSamples, CohortEffects
from cellchoir.deconvolution.content import Content
from cellchoir.deconvolution.methods.choir.cohort import GeneEffects, SharedError
from cellchoir.errors import InputError

_MIN_GENE_SHARE = 0.5  # Of a saved cohort's markers, which a later bulk must have.


class CohortFit(NamedTuple):
    """What the samples of a cohort share."""

    effects: GeneEffects
    error: SharedError
    content: Content
    is_microarray: bool


def label_effects(
    cohort: CohortFit, reference: Reference, genes: pd.Index, calibrations: list[CalibrationSamples | None]
) -> CohortEffects:
    """Label the effects. `calibrations` holds the known samples and those with an expected mean."""
    effects, error, content, is_microarray = cohort
    by_type = {"log_bias": error.log_bias, "content": content.values, "log_sd": content.log_sd}
    return CohortEffects(
        genes=pd.DataFrame({"factor": effects.factors, "level": effects.levels}, genes[effects.genes]),
        cell_types=pd.DataFrame(by_type | {"total": reference.totals}, reference.cell_types),
        covariance=error.covariance,
        platform_variance=float(error.platform_variance),
        content_source=content.source,
        has_content=content.is_informative,
        is_microarray=is_microarray,
        known=calibrations[0],
        expected=calibrations[1],
    )


def restore_effects(saved: CohortEffects, reference: Reference, genes: pd.Index, factor_count: int) -> CohortFit:
    """Align saved effects with the usable `genes` of a later bulk."""
    types, markers = saved.cell_types, saved.genes[saved.genes.index.isin(genes)]
    if not types.index.equals(reference.cell_types) or not np.allclose(types["total"], reference.totals):
        raise InputError("cohort_effects were learnt with another reference. Give the same reference and cell_type.")
    if (saved_count := len(saved.covariance) - len(types)) != factor_count:
        raise InputError(f"cohort_effects have {saved_count} factors, not {factor_count}. Give the same programs.")
    if len(markers) < _MIN_GENE_SHARE * len(saved.genes):
        raise InputError(
            f"The bulk has only {len(markers):,} of the {len(saved.genes):,} marker genes of cohort_effects. Give "
            "samples that were quantified like the cohort's, or leave cohort_effects out."
        )
    log_bias, values, log_sd = types[["log_bias", "content", "log_sd"]].to_numpy().T
    return CohortFit(
        GeneEffects(genes.get_indexer(markers.index), markers["factor"].to_numpy(), markers["level"].to_numpy()),
        SharedError(log_bias, saved.covariance, np.asarray(saved.platform_variance)),
        Content(values, log_sd, saved.content_source, [], saved.has_content),
        saved.is_microarray,
    )
