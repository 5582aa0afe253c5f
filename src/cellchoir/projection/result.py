"""The result of a projection."""

from dataclasses import dataclass, field
from typing import ClassVar

import pandas as pd

from cellchoir.design.summary import describe_unmatched_samples
from cellchoir.errors import format_name_list
from cellchoir.projection.classification import NEW, REFERENCE
from cellchoir.results.conversion import ConvertibleResult


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Projection(ConvertibleResult):
    """New samples on a model's factors.

    Attributes
    ----------
    scores, score_sd
        Samples x factors, and their standard deviations.
    view_scores
        (view, sample) x factors: the posterior mean given that view alone. It is near 0 where a factor does not act.
    diagnostics
        By sample: `cohort`, `n_views`, `n_features`, `misfit`, its `limit`, `worst_view` and `flagged`. Misfit is the
        residual variance over that of a typical reference sample with as many cells that was held out of the fit.
        `training_sample` names the fitted sample that a new one repeats, by their `training_overlap`, or is empty.
    view_misfit
        Samples x views, NaN where a sample lacks the view.
    cohorts
        By cohort: `n`, the `shift` that its samples share (a variance, over that of the noise), its `limit`, `shifted`.
    imputed, imputed_sd
        By view, samples x features for the samples that lack it: predictions, and the standard deviations of a typical
        profile about them. Genes are in natural-log CPM.
    samples, reference_scores
        The new samples' columns, and the model's own scores.
    notes
        How genes, studies and batches were matched.
    probabilities, classes
        With `classify`, by (set, sample), where the set is "reference" or "new": class probabilities, which are out of
        bag for the reference, and the known classes.
    performance
        With `classify`, a row per set and class: `n`, `n_class`, `recall`, and `auroc` and `auprc` against the other
        classes, each with the `_lower` and `_upper` ends of a 95% interval from resampling donors.
    """

    KIND: ClassVar[str] = "projection"

    scores: pd.DataFrame
    score_sd: pd.DataFrame
    view_scores: pd.DataFrame
    diagnostics: pd.DataFrame
    view_misfit: pd.DataFrame
    cohorts: pd.DataFrame
    imputed: dict[str, pd.DataFrame] = field(default_factory=dict)
    imputed_sd: dict[str, pd.DataFrame] = field(default_factory=dict)
    samples: pd.DataFrame
    reference_scores: pd.DataFrame
    notes: list[str]
    probabilities: pd.DataFrame | None = None
    classes: pd.Series | None = None
    performance: pd.DataFrame | None = None

    @property
    def training_samples(self) -> pd.Index:
        """The new samples that repeat a sample of the fit."""
        return self.diagnostics.index[
            self.diagnostics.reindex(columns=["training_sample"], fill_value="").iloc[:, 0] != ""
        ]

    @property
    def has_platform_shift(self) -> pd.Series:
        """By sample, whether its cohort is shifted or, for a cohort too small to tell, whether it is flagged."""
        cohorts = self.cohorts.loc[self.diagnostics["cohort"]].set_axis(self.diagnostics.index)
        is_shifted = cohorts["shifted"] | (cohorts["shift"].isna() & self.diagnostics["flagged"])
        # Results of format 1 have no such column, and keep the classes that they were written with.
        return is_shifted & ("training_sample" in self.diagnostics)

    @property
    def predictions(self) -> pd.DataFrame | None:
        """For each new sample, the `predicted` class and then each class's probability.

        The class is missing for a sample with a platform shift, whose probabilities only rank it within its cohort.
        """
        if self.probabilities is None:
            return None
        new = self.probabilities.loc[NEW]
        predicted = new.idxmax(axis="columns").mask(self.has_platform_shift)
        return pd.concat([predicted.rename("predicted"), new], axis="columns")

    @property
    def out_of_bag_error(self) -> float | None:
        """The share of reference samples misclassified by trees that lacked their donor, averaged over the classes."""
        if self.performance is None:
            return None
        return float(1 - self.performance.loc[self.performance["set"] == REFERENCE, "recall"].mean())

    def findings(self) -> list[str]:
        """Summarise the result."""
        (n_samples, n_factors), n_views = self.scores.shape, self.view_misfit.shape[1]
        variant = " by the pseudo-inverse" * (self.settings["method"] == "pinv")
        variant += ", centred on their own cohort" * self.settings["centre"]
        lines = [
            f"Projected {_format_count(n_samples, 'sample')} onto {_format_count(n_factors, 'factor')}{variant}, from "
            f"{self.view_misfit.notna().any().sum()} of the model's {_format_count(n_views, 'view')}.",
            *self._describe_training_samples(),
            *self._describe_fit(),
            *self._describe_classes(),
        ]
        if len(unscored := self.dropped.query("kind == 'sample' and view == ''")["name"]):
            count, names = _format_count(len(unscored), "sample"), format_name_list(unscored, 3)
            lines.append(f"No score for {count} ({names}); dropped.tsv gives the reason.")
        # The notes share the lines that remain of the ten.
        notes, room = describe_unmatched_samples(self.dropped) + self.notes, max(_MAX_LINES - len(lines), 1)
        return lines + notes[: room - 1] + [" ".join(notes[room - 1 :])] * (len(notes) >= room)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes."""
        labelled = {name: getattr(self, name) for name in _LABELLED if getattr(self, name) is not None}
        for name, views in (("imputed", self.imputed), ("imputed_sd", self.imputed_sd)):
            if views:
                labelled[name] = pd.concat({view: table.T for view, table in views.items()}, names=["view", "feature"])
        tables = {name: table.reset_index(allow_duplicates=True) for name, table in labelled.items()}
        if self.performance is not None:
            tables["performance"] = self.performance
        return tables | super().tables()

    def _describe_training_samples(self) -> list[str]:
        if (names := self.training_samples).empty:
            return []
        return [
            f"{len(names):,} of {len(self.scores):,} samples are training samples of the model "
            f"({format_name_list(names, 3)}), so they are no test of it"
            + (", and are left out of the performance on new samples." if self.performance is not None else ".")
        ]

    def _describe_fit(self) -> list[str]:
        shifts = self.cohorts.loc[self.cohorts["shifted"], "shift"]
        lines = [
            f"The samples of {format_name_list(shifts.index)} share a shift from the reference, with up to "
            f"{shifts.max():.1f} times the variance of the noise, as after a change of platform, so their scores may "
            "be offset. If the cohort has a mix of conditions like the reference's, set centre (--centre)."
        ] * (not shifts.empty)
        flagged = self.diagnostics[self.diagnostics["flagged"]].sort_values("misfit", ascending=False)
        if flagged.empty:
            return [*lines, "No sample is flagged for a bad fit."]
        cause = " If they come from another platform, their scores may be offset." * (
            shifts.empty and not self.settings["centre"] and 2 * len(flagged) >= len(self.scores)
        )
        return [
            *lines,
            f"The model fits {len(flagged)} of {_format_count(len(self.scores), 'sample')} badly "
            f"({format_name_list(flagged.index, 3)}), with up to {flagged['misfit'].max():.1f} times the usual "
            f"residual variance.{cause}",
        ]

    def _describe_classes(self) -> list[str]:
        if self.performance is None or self.predictions is None:
            return []
        predicted, column = self.predictions.iloc[:, 0], self.settings["classify"]
        counts = ", ".join(f"{count} {name}" for name, count in predicted.value_counts().items())
        parts = [f"Predicted {column}: {counts}."] * bool(counts)
        if withheld_count := int(predicted.isna().sum()):
            parts.append(
                f"No {column} is predicted for {_format_count(withheld_count, 'sample')}, since a platform shift would "
                "decide the class; their probabilities only rank them within a cohort."
            )
        parts.append(
            f"With whole donors held out, the reference's class-balanced error is {self.out_of_bag_error:.0%}."
        )
        lines = [" ".join(parts)]
        evaluated = self.performance[self.performance["set"] == NEW]
        if evaluated["recall"].notna().any():
            lines[0] += f" On the new samples that have labels it is {1 - evaluated['recall'].mean():.0%}."
        for _, row in evaluated.dropna(subset="auroc").nlargest(_MAX_CLASS_LINES, "n_class").iterrows():
            lines.append(
                f"Against the new samples' own labels, {row['class']!r} has AUROC {_format_interval(row, 'auroc')} and "
                f"AUPRC {_format_interval(row, 'auprc')}, where chance gives 0.50 and {row['n_class'] / row['n']:.2f}."
            )
        return lines


_MAX_LINES, _MAX_CLASS_LINES = 10, 3
_LABELLED = ("scores", "score_sd", "view_scores", "diagnostics", "view_misfit", "cohorts", "predictions")


def _format_count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _format_interval(row: pd.Series, area: str) -> str:
    lower, upper = row[f"{area}_lower"], row[f"{area}_upper"]
    return f"{row[area]:.2f}" + ("" if pd.isna(lower) else f" ({lower:.2f} to {upper:.2f})")
