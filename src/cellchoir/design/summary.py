"""Summary sentences for tables of tests. Tables of format 1 lack the columns that qualify an association."""

import numpy as np
import pandas as pd

from cellchoir.design.associations import NOT_TESTED
from cellchoir.design.significance import select_significant
from cellchoir.errors import format_name_list, join_words
from cellchoir.stats.multiple_testing import MAX_FDR

_ASSUMPTIONS = {
    "technical": "assumed technical",
    "demographic": "assumed a demographic confounder",
    "consequence": "assumed a possible consequence or restatement of {covariate}",
}
_MAX_NAMED_RESPONSES = 3


def is_plain_finding(tests: pd.DataFrame) -> pd.Series:
    """Mark the rows that hold in their studies, and that no technical or demographic column could account for.

    Such a row may still be inseparable from a consequence of its covariate, which `describe_caveats` states.
    """
    notes = tests.reindex(columns=["confounder_role", "unreplicated_in"]).astype("str").fillna("")
    return notes["confounder_role"].isin(["", "consequence"]) & (notes["unreplicated_in"] == "")


def sort_plain_first(tests: pd.DataFrame) -> pd.DataFrame:
    """Move the plain findings to the top, and keep the order otherwise."""
    return tests.iloc[np.argsort(~is_plain_finding(tests).to_numpy(), kind="stable")]


def describe_effect(test: pd.Series) -> str:
    """Describe a row of associations as a predicate, such as "is higher with sex M than with sex F (adjusted ...)"."""
    name, kind, high, low = test["covariate"], test.get("term_kind"), test["high_in"], test["low_in"]
    if kind == "interaction":
        effect = f"shows the interaction {name}"
    elif kind == "spline":
        effect = f"varies with {name}"
    elif kind == "survival":
        effect = f"predicts {high}er {name}, with a hazard ratio of {np.exp(test['effect']):.2g} per standard deviation"
    elif kind == "trend":
        effect = f"rises along {name} from {low} to {high}"
    elif kind in ("quantity", "codes") or (kind is None and {high, low} == {"high", "low"}):
        effect = f"is higher with {high} {name} than with {low} {name}"
    else:
        effect = f"is higher with {name} {high} than with {name} {low}"
    return f"{effect} (adjusted p = {test['p_adjusted']:.1g})"


def describe_confounding(test: pd.Series) -> str:
    """Return the sentence that qualifies a confounded row of associations or contrasts, or else ""."""
    if not test.get("confounded_with"):
        return ""
    assumption = _ASSUMPTIONS[test["confounder_role"]].format(covariate=test["covariate"])
    p_value = test["p_confounded"]
    outcome = "it cannot be estimated" if np.isnan(p_value) else f"p = {p_value:.1g}"
    return (
        f"The association with {test['covariate']} is confounded with {test['confounded_with']}: adjusted for "
        f"{test['confounder']} ({assumption}), {outcome}."
    )


def describe_caveats(test: pd.Series) -> str:
    """Return the sentences on a row's confounders and on the studies in which it does not hold, or else ""."""
    studies = test.get("unreplicated_in")
    replication = f"The association with {test['covariate']} does not hold in {studies}." if studies else ""
    return " ".join(filter(None, [describe_confounding(test), replication]))


def describe_test_notes(tests: pd.DataFrame) -> list[str]:
    """Return a line on covariates that were not tested or whose integer codes were taken as a quantity, if any."""
    notes = []
    if len(untested := tests.loc[tests["test"] == NOT_TESTED, "covariate"].unique()):
        notes.append(f"Not tested, since the result would rest on a group of one: {join_words(untested)}.")
    if "term_kind" in tests and len(coded := tests.loc[tests["term_kind"] == "codes", "covariate"].unique()):
        notes.append(
            f"The integer codes of {join_words(coded)} were tested as a quantity; if they name groups, set "
            f"categorical (--categorical {coded[0]})."
        )
    return [" ".join(notes)] if notes else []


def describe_associations(tests: pd.DataFrame, subject: str, *, name_column: str = "factor") -> list[str]:
    """Return a line per associated covariate, with its strongest rows and their caveats, then one for all others."""
    lines, null_covariates, opening = [], [], f"At {MAX_FDR:.0%} FDR, {subject}"
    for covariate, own in tests[tests["test"] != NOT_TESTED].groupby("covariate", sort=False):
        if (found := select_significant(own)).empty:
            null_covariates.append(repr(covariate))
            continue
        shown = sort_plain_first(found).head(_MAX_NAMED_RESPONSES)
        names = [
            f"{test[name_column]}" + f" (highest in {test['high_in']})" * bool(test["high_in"])
            for _, test in shown.iterrows()
        ]
        more = f" and {len(found) - len(shown)} more" * (len(found) > len(shown))
        subject_text = opening if is_plain_finding(found).any() else f"Not established: at {MAX_FDR:.0%} FDR, {subject}"
        sentences = [f"{subject_text} differs with {covariate!r}: {', '.join(names)}{more}."]
        caveats = {test[name_column]: text for _, test in shown.iterrows() if (text := describe_caveats(test))}
        if caveats:
            first, *others = caveats
            sentences.append(f"For {first}: {caveats[first]}")
            sentences += [f"Such a caveat also applies to {join_words(others)}."] if others else []
        lines.append(" ".join(sentences))
    return [*lines, f"{opening} shows no change with {join_words(null_covariates)}."] if null_covariates else lines


def describe_contrasts(tests: pd.DataFrame, subject: str, *, limit: int = 1) -> list[str]:
    """Return a line per associated covariate, with its `limit` strongest contrasts, then one for all others.

    If the table has `p_specificity`, only contrasts that also pass that test are spelled out.
    """
    lines, null_counts = [], {}
    for covariate, own in tests.groupby("covariate", sort=False):
        if (found := select_significant(own)).empty:
            null_counts[covariate] = len(own)
            continue
        count = f"{subject} against {covariate}: {len(found):,} of {len(own):,} tests pass an FDR of {MAX_FDR:.0%}"
        if "p_specificity" in found and found["p_specificity"].notna().any():
            found = found[found["p_specificity"] < MAX_FDR]
            count += f"; {len(found) or 'none'} of them also exceed{'s' * (len(found) < 2)} matched random signatures"
            count += "" if len(found) else ", so no transfer is shown"
        if "confounded_with" in found and (confounded_count := (found["confounded_with"] != "").sum()):
            count += f" ({confounded_count:,} confounded)"
        shown = sort_plain_first(found).head(limit)
        lines.append(" ".join([f"{count}.", *(_describe_contrast(test) for _, test in shown.iterrows())]))
    if null_counts:
        total = sum(null_counts.values())
        lines.append(f"{subject} against {join_words(null_counts)}: 0 of {total:,} tests pass an FDR of {MAX_FDR:.0%}.")
    return lines


def describe_unmatched_samples(dropped: pd.DataFrame) -> list[str]:
    """Return a line that counts the samples without a row in the metadata, if there are any."""
    if not len(names := dropped.loc[dropped["code"] == "no_metadata", "name"].unique()):
        return []
    rows = dropped.loc[(dropped["kind"] == "metadata row") & (dropped["code"] == "unmatched"), "name"].unique()
    unused = f" Unmatched metadata rows: {len(rows):,} ({format_name_list(rows, 3)})." if len(rows) else ""
    subject = "1 sample has" if len(names) == 1 else f"{len(names):,} samples have"
    return [f"{subject} no row in the metadata ({format_name_list(names, 3)}).{unused}"]


def _describe_contrast(test: pd.Series) -> str:
    kind, is_positive = test.get("term_kind"), test["effect"] > 0
    if kind in ("interaction", "spline") and np.isnan(test["lower"]):
        how = "varies with it"
    elif kind == "interaction":
        how = f"has a {'positive' if is_positive else 'negative'} interaction"
        how += f" in {test['level']}" * bool(test["level"])
    elif kind == "survival":
        how = f"predicts {'shorter' if is_positive else 'longer'} survival"
    elif test["level"]:
        how = f"is {'higher' if is_positive else 'lower'} in {test['level']} than in {test['baseline']}"
    else:
        how = f"{'rises' if is_positive else 'falls'} with it"
    auroc = "" if np.isnan(test["auroc"]) else f", AUROC {max(test['auroc'], 1 - test['auroc']):.2f}"
    sentence = f"{test['signature']} {how} (effect {test['effect']:.2f}{auroc}, adjusted p = {test['p_adjusted']:.1g})."
    return f"{sentence} {describe_confounding(test)}".strip()
