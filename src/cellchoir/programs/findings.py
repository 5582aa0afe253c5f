"""The summary of a model, for the terminal, the report and `repr`."""

from collections.abc import Iterator

import pandas as pd

from cellchoir.design.associations import NOT_TESTED
from cellchoir.design.significance import select_significant
from cellchoir.design.summary import (
    describe_caveats,
    describe_effect,
    describe_test_notes,
    describe_unmatched_samples,
    is_plain_finding,
)
from cellchoir.errors import format_name_list, join_words
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.genes import describe_case_pairing
from cellchoir.programs.registry import collect_factor_warnings, list_completed_analyses
from cellchoir.stats.multiple_testing import MAX_FDR

_MAX_LINES = 10
_MAX_DESCRIBED_FACTORS, _MAX_UNASSOCIATED_FACTORS, _MAX_DESCRIBED_CAVEATS = 5, 3, 2


def summarize_model(model: FactorModel) -> list[str]:
    """Describe the fit, the factors that are associated with covariates, and the warnings, in at most ten lines."""
    warnings = collect_factor_warnings(model)
    tests = model.analyses.get("associations") if model.scores.shape[1] else None
    found = pd.DataFrame(columns=["factor"]) if tests is None else select_significant(tests)
    plain, doubtful = found[is_plain_finding(found)], found[~is_plain_finding(found)]
    test_lines = _describe_doubtful(doubtful) + ([] if tests is None else [" ".join(_describe_tests(model, tests))])
    analysis_lines = [line for analysis in list_completed_analyses(model) for line in analysis.summarize(model)]
    analysis_lines += [] if tests is None or tests.empty else _describe_donors(model)

    factors = plain["factor"].unique()
    other_line_count = 1 + len(list(filter(None, test_lines))) + len(analysis_lines) + bool(warnings)
    free_line_count = _MAX_LINES - other_line_count
    described = factors[: min(max(free_line_count, 2), _MAX_DESCRIBED_FACTORS)]
    notes = [*_describe_fit(model), *describe_unmatched_samples(model.dropped), *describe_case_pairing(model.dropped)]
    lines = [" ".join(notes)]
    lines += [
        _describe_factor(model, name, plain[plain["factor"] == name], warnings.pop(name, [])) for name in described
    ]
    if len(factors) > len(described):
        lines[-1] += f" Weaker associations: {join_words(factors[len(described) :])}."
    lines += test_lines
    if not len(factors):
        # With no association to report, the largest factors without a warning say what was found.
        largest = model.scores.columns.difference([*warnings, *doubtful["factor"]], sort=False)
        largest = largest[: min(max(free_line_count, 1), _MAX_UNASSOCIATED_FACTORS)]
        lines += [_describe_factor(model, name, plain, []) for name in largest]
    lines = [line for line in (*lines, _describe_warnings(warnings), *analysis_lines) if line]
    return lines if len(lines) <= _MAX_LINES else [*lines[: _MAX_LINES - 1], " ".join(lines[_MAX_LINES - 1 :])]


def _describe_fit(model: FactorModel) -> Iterator[str]:
    sample_count, factor_count = model.scores.shape
    data = f"{len(model.views)} view{'s' * (len(model.views) > 1)} of {sample_count} samples"
    if source := model.settings.get("counts_source"):
        data += f" (raw counts from {source})"
    if factor_count:
        low, high = model.total_variance.min(), model.total_variance.max()
        share = f"{high:.0%}" if f"{low:.0%}" == f"{high:.0%}" else f"{low:.0%} to {high:.0%}"
        subject = "1 factor explains" if factor_count == 1 else f"{factor_count} factors explain"
        yield f"{subject} {share} of the variance in {data}."
    else:
        yield f"No factor stands out from noise in {data}: the cell types show no shared program."
    if (evidence := model.factor_evidence) is not None and factor_count:
        significant_count = (evidence["kept"] | (evidence["strength"] > evidence["threshold"])).sum()
        if significant_count > factor_count:
            yield (
                f"--factors {significant_count} would fit all that exceed noise, but halves of the donors reproduce "
                "too few of those."
            )
    if count := model.dropped.loc[model.dropped["kind"] == "sample", "name"].nunique():
        yield f"{count} more sample{'s were' if count > 1 else ' was'} left out; dropped.tsv says why."
    if model.outliers:
        yield f"Outlying samples have scores, but did not shape the loadings: {format_name_list(model.outliers)}."
    if not model.converged:
        yield "The fit did not converge, so weak factors may be mixtures."


def _describe_tests(model: FactorModel, tests: pd.DataFrame) -> Iterator[str]:
    if tests.empty:
        columns = [str(name) for name, column in model.samples.items() if column.nunique() > 1]
        hint = f" These can be, with --covariate: {', '.join(columns[:12])}." if columns else ""
        yield f"No covariate was tested.{hint}"
        return
    yield from describe_test_notes(tests)
    sizes = tests[tests["test"] != NOT_TESTED].groupby("covariate", sort=False)["n"].first()
    if len(null := sizes.index.difference(select_significant(tests)["covariate"], sort=False)):
        yield f"No factor is associated with {join_words(null)} at a false discovery rate of {MAX_FDR:.0%}."
    total = len(model.scores)
    if partial := [f"{join_words(own.index)} on {size}" for size, own in sizes[sizes < total].groupby(sizes)]:
        yield f"Missing values or groups of one left only some of the {total} samples to test: {'; '.join(partial)}."


def _describe_donors(model: FactorModel) -> Iterator[str]:
    if donor := model.settings.get("donor_used"):
        how = "" if model.settings["donor"] else " That column was found in the data; --donor none turns this off."
        yield f"Samples with the same {donor} were tested as repeated measures.{how}"


def _describe_doubtful(tests: pd.DataFrame) -> list[str]:
    """Return a line on the significant associations that are confounded, or that do not hold in their studies."""
    if tests.empty:
        return []
    is_shown = tests.index.isin(tests.drop_duplicates("covariate").index[:_MAX_DESCRIBED_CAVEATS])
    sentences = [
        f"{test['factor']} {describe_effect(test)}. {describe_caveats(test)}" for _, test in tests[is_shown].iterrows()
    ]
    others = [
        f"{join_words(own)} with {name}" for name, own in tests[~is_shown].groupby("covariate", sort=False)["factor"]
    ]
    sentences += [f"Also confounded or not replicated: {'; '.join(others)}."] if others else []
    return [f"Not established: {' '.join(sentences)}"]


def _describe_warnings(warnings: dict[str, list[str]]) -> str:
    """Give each warning once, after all the factors that have it."""
    factors: dict[str, list[str]] = {}
    for factor, texts in warnings.items():
        for text in texts:
            factors.setdefault(text, []).append(factor)
    texts_by_group: dict[tuple[str, ...], list[str]] = {}
    for text, names in factors.items():
        texts_by_group.setdefault(tuple(names), []).append(text)
    parts = [
        f"{'each of ' * (len(names) > 1)}{join_words(names)} {join_words(texts)}"
        for names, texts in texts_by_group.items()
    ]
    return f"Warning: {'; '.join(parts)}." if parts else ""


def _describe_factor(model: FactorModel, factor: str, tests: pd.DataFrame, warnings: list[str]) -> str:
    rows = [test for _, test in tests.iterrows()]
    variance = model.variance[factor].nlargest(3)
    views = [f"{view} ({share:.0%})" for view, share in variance.items() if share >= 0.2 * variance.max()]
    sentences = [f"{factor} {join_words(map(describe_effect, rows))}.", *map(describe_caveats, rows)] if rows else []
    sentences.append(f"{'It' if rows else factor} explains most variance in {join_words(views)}.")
    sentences += [analysis.describe_factor(model, factor) for analysis in list_completed_analyses(model)]
    if warnings:
        sentences.append(f"Warning: it {join_words(warnings)}.")
    return " ".join(filter(None, sentences))
