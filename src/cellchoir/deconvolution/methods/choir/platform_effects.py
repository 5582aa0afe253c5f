"""What is known of the bulk's platform before the fit: gene lengths, and the calibration samples of weights."""

from typing import NamedTuple

import numpy as np

from cellchoir.deconvolution.content import Content
from cellchoir.deconvolution.method import Problem
from cellchoir.deconvolution.methods.choir.calibration import normalize_rows
from cellchoir.deconvolution.methods.choir.cohort import Covariate
from cellchoir.deconvolution.normalization import normalize_bulk
from cellchoir.deconvolution.profiles import TypeProfiles, build_type_profiles
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.genes import match_genes
from cellchoir.stats.mixture import PSEUDOCOUNT

_LENGTH_SLOPE_SD, _CALIBRATION_SLOPE_SD = 0.5, 0.2


class Platform(NamedTuple):
    """The profiles on the genes that can be fitted, and the covariates of those genes' platform effects."""

    profiles: TypeProfiles
    covariates: list[Covariate]
    notes: list[str]
    dropped: list[Exclusion]


def build_platform(problem: Problem, content: Content) -> Platform:
    """Return the profiles, and what gene lengths or the weights' calibration samples say of the platform."""
    profiles, weights, covariates, notes, dropped = problem.profiles, problem.weights, [], [], []
    if weights is not None:
        shared, sides = problem.bulk.values.columns, ("the bulk", "the weights")
        match = match_genes(problem.reference.genes.loc[shared], weights.bulk.columns, maps=problem.maps, names=sides)
        known_bulk, notes = match.translate(weights.bulk), match.warnings
        dropped = [Exclusion("gene", g, "", "not in the weights", "unmatched") for g in shared.difference(match.pairs)]
        profiles = build_type_profiles(problem.reference, known_bulk.columns) if dropped else profiles
        fractions = weights.fractions[[problem.weight_labels[name] for name in problem.reference.cell_types]]
        known_bulk = known_bulk.loc[fractions.index, profiles.genes]
        if (is_used := (fractions.any(axis="columns") & known_bulk.any(axis="columns")).to_numpy()).any():
            shares = normalize_rows(fractions.to_numpy()[is_used] * content.values * profiles.coverage)
            bulk = normalize_bulk(known_bulk.to_numpy()[is_used], profiles.cpm)
            values = bulk.get_linear_values(np.arange(len(profiles.genes)), shares, profiles.cpm)
            effects = np.log((values.mean(axis=0) + PSEUDOCOUNT) / (shares.mean(axis=0) @ profiles.cpm + PSEUDOCOUNT))
            notes = [
                *notes,
                f"Platform effects were learnt from {len(shares)} calibration sample{'s' * (len(shares) > 1)}.",
            ]
            covariates.append(Covariate(effects, 1.0, _CALIBRATION_SLOPE_SD))
    if problem.bulk.lengths is not None and (logs := np.log(problem.bulk.lengths[profiles.genes])).notna().any():
        # Full-length read counts grow with length, on either side; UMIs and TPM do not. The slope is fitted, so 3'
        # counts and CPM, which look like their opposites, do no harm.
        slope = 0 if weights is not None else problem.bulk.is_counts - problem.reference.has_read_counts
        covariates.append(Covariate(logs.fillna(logs.median()).to_numpy(), float(slope), _LENGTH_SLOPE_SD))
    return Platform(profiles, covariates, notes, [*dropped, *profiles.dropped])
