"""Whether groups of bulk samples differ in composition, in state, or in both."""

from dataclasses import replace

import numpy as np
import pandas as pd

from cellchoir.deconvolution.diagnostics import compute_marker_residuals
from cellchoir.deconvolution.method import Problem
from cellchoir.deconvolution.result import Deconvolution
from cellchoir.design.associations import analyze_associations
from cellchoir.design.columns import is_numeric
from cellchoir.design.composition import PSEUDO_FRACTION, analyze_composition, compute_centred_log_ratios
from cellchoir.design.hypotheses import Hypothesis
from cellchoir.design.metadata import join_metadata
from cellchoir.design.options import DesignOptions
from cellchoir.design.specification import Design
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions
from cellchoir.io.tables.samples import TableSource
from cellchoir.programs.embeddings import silhouettes
from cellchoir.programs.silhouette_tests import compare_silhouettes

# A change of state could explain a change in a type if its markers' changes scatter by this multiple of it, and by this
# multiple of the variance that their noise gives.
_MIN_MARKER_SCATTER, _MIN_VARIANCE_RATIO = 0.3, 2.0


def build_bulk_design(
    names: pd.Index, metadata: TableSource, options: DesignOptions, *, is_atlas_donor: bool = False
) -> tuple[Design, pd.DataFrame]:
    """Build the design and list the unmatched samples and rows. A donor column of the atlas may be absent here."""
    samples, unused = join_metadata(pd.DataFrame(index=names), metadata)
    if not options.has_terms:
        columns = format_name_list(samples.columns, 10)
        raise InputError(f"Set covariate (--covariate) to the metadata's column to test: {columns}.")
    if is_atlas_donor and options.donor not in samples:
        options = replace(options, donor=None)
    return Design.from_samples(samples, options), unused


def select_baseline_samples(design: Design) -> pd.Index:
    """Return the samples at the reference level of the first covariate of groups, or else all samples."""
    for column in design.covariates:
        if isinstance(column.dtype, pd.CategoricalDtype):
            return column.index[column == column.cat.remove_unused_categories().cat.categories[0]]
    return design.samples.index


def compare_groups(result: Deconvolution, design: Design, problem: Problem) -> Deconvolution:
    """Add the tests of composition and of scores, each a family of its own, and the silhouettes of the two."""
    fractions = result.fractions
    if problem.bulk.is_counts:
        design = design.add_measurements(problem.bulk.totals.apply(np.log).round(9).to_frame("library_size"))
    embeddings = {"composition": compute_centred_log_ratios(fractions, prior=PSEUDO_FRACTION)}
    analyses = {"composition": analyze_composition(fractions, design, pseudocount=PSEUDO_FRACTION)}
    if result.scores is not None and len(result.scores.columns):
        embeddings["state"], analyses["state"] = result.scores, analyze_associations(result.scores, design)
    tests = _stack_tables({kind: each.associations for kind, each in analyses.items()}, "kind")
    residuals = compute_marker_residuals(problem.bulk, result.rna_fractions, problem.profiles)
    explained = [
        (hypothesis.name, name)
        for hypothesis in design.build_hypotheses(fractions.index)
        for name in _find_changes_of_state(residuals, embeddings["composition"], hypothesis)
    ]
    is_explained = pd.MultiIndex.from_frame(tests[["covariate", "factor"]]).isin(explained)
    tests["state_could_explain"] = is_explained & (tests["kind"] == "composition")
    samples = pd.concat(design.covariates, axis="columns").loc[fractions.index]
    result = replace(
        result,
        samples=samples,
        tests=tests.rename(columns={"factor": "name"}),
        coefficients=_stack_tables({kind: each.coefficients for kind, each in analyses.items()}, "kind"),
        screen=_stack_tables({kind: each.screen for kind, each in analyses.items()}, "kind"),
        confounders=_stack_tables({kind: each.confounders for kind, each in analyses.items()}, "kind"),
        dropped=concat_exclusions(result.dropped, analyses["composition"].dropped),
    )
    groups = {str(name): column for name, column in samples.items() if not is_numeric(column)}
    if "state" not in embeddings or not groups:
        return result
    widths = {name: silhouettes(embeddings, column) for name, column in groups.items()}
    comparisons = {
        name: compare_silhouettes(embeddings, table, [("composition", "state")], design.donors)
        for name, table in widths.items()
    }
    return replace(
        result, silhouettes=_stack_tables(widths, "covariate"), silhouette_tests=_stack_tables(comparisons, "covariate")
    )


def _find_changes_of_state(residuals: np.ndarray, log_ratios: pd.DataFrame, hypothesis: Hypothesis) -> pd.Index:
    """Return the types whose change with a term is small beside the disagreement of markers about that term.

    More cells of a type move all of its markers alike, which leaves no residual; a change of state moves some of them.
    Disagreement in the typical type counts too, since each type is tested as a ratio to others.
    residuals: (n_samples, n_types, n_markers), in the order of `log_ratios`.
    """
    rows = log_ratios.index.get_indexer(hypothesis.samples)
    responses = np.dstack([log_ratios.to_numpy(), residuals])[rows].reshape(len(rows), -1)
    nuisance, tested = np.split(hypothesis.matrix, [-hypothesis.tested_count], axis=1)
    if hypothesis.donors is not None:  # A term that varies within donors is compared within them.
        with_donors = np.hstack([nuisance, pd.get_dummies(hypothesis.donors, dtype=float)])
        if _remove_columns(tested, with_donors).var() > _remove_columns(tested, nuisance).var() / 2:
            nuisance = with_donors
    basis = np.linalg.qr(_remove_columns(tested, nuisance))[0]
    responses = _remove_columns(responses, nuisance)
    effects = (basis.T @ responses).reshape(hypothesis.tested_count, log_ratios.shape[1], -1)
    error_count = max(len(rows) - np.linalg.matrix_rank(nuisance) - hypothesis.tested_count, 1)
    errors = (_remove_columns(responses, basis) ** 2).sum(axis=0).reshape(effects.shape[1:]) / error_count
    scatter, noise = effects[..., 1:].var(axis=2).sum(axis=0), hypothesis.tested_count * errors[:, 1:].mean(axis=1)
    excess = np.where(scatter > _MIN_VARIANCE_RATIO * noise, scatter - noise, 0)
    changes = (effects[..., 0] ** 2).sum(axis=0)
    return log_ratios.columns[np.maximum(excess, np.median(excess)) > _MIN_MARKER_SCATTER**2 * changes]


def _remove_columns(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.asarray(values - columns @ np.linalg.lstsq(columns, values)[0])


def _stack_tables(tables: dict[str, pd.DataFrame], column: str) -> pd.DataFrame:
    return pd.concat(tables, names=[column]).reset_index(column).reset_index(drop=True)
