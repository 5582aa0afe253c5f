"""A study design: the tested terms, the adjustment and the donors, validated against the sample table."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from cellchoir.design.columns import (
    Columns,
    get_covariate_column,
    get_sample_column,
    is_numeric,
    normalize_column_names,
    to_categorical,
)
from cellchoir.design.donors import resolve_donors
from cellchoir.design.hypotheses import Hypothesis, build_hypothesis
from cellchoir.design.levels import apply_ordinal_levels, order_levels
from cellchoir.design.matrices import check_confounding
from cellchoir.design.options import DesignOptions
from cellchoir.design.roles import Role, assign_role
from cellchoir.design.survival import get_survival_columns
from cellchoir.design.terms import Term, Variable, has_integer_codes
from cellchoir.errors import InputError

_MAX_SCREENED_LEVELS = 200


@dataclass(frozen=True, eq=False)
class Design:
    """What is tested, and how. All tables and columns have the index of `samples`.

    Attributes
    ----------
    terms, conditional_terms
        The tested terms, and the main effects of the full model of an interaction, which are only estimated.
    covariates
        The columns that the terms use. Groups have their reference level first.
    measurements
        Technical quantities that the confounder screen adds to the columns of `samples`.
    """

    options: DesignOptions
    samples: pd.DataFrame
    terms: list[Term]
    conditional_terms: list[Term]
    covariates: list[pd.Series]
    adjusters: list[pd.Series]
    donors: pd.Series | None
    study: str | None = None
    measurements: pd.DataFrame | None = None

    @classmethod
    def from_samples(
        cls,
        samples: pd.DataFrame,
        options: DesignOptions,
        *,
        batch: str | None = None,
        study: str | None = None,
        regress_out: Columns | None = None,
        dropped: pd.DataFrame | None = None,
    ) -> Self:
        """Look up and validate the columns, which is fast enough to do before any fit.

        `batch`, `study` and `regress_out` name what a fit removed. The tests adjust for it, and a covariate that it
        largely determines is refused. `dropped` explains columns that are absent from `samples`.
        """
        reader = _ColumnReader(samples, options, dropped, {})
        terms = reader.read_terms()
        adjusters = {name: reader.read_adjuster(name) for name in options.adjust_names}
        removed = [("regress_out", name) for name in normalize_column_names(regress_out)]
        for role, name in [*removed, ("batch", batch), ("study", study)]:
            if name is not None:
                column = get_sample_column(samples, name, option=role, dropped=dropped)
                adjusters[name] = column if role == "regress_out" else to_categorical(column)
                for covariate in reader.covariates.values():
                    if covariate.name != name or name in options.covariate_names:
                        check_confounding(covariate, adjusters[name], role=role)
        for name in options.reference_levels.keys() - reader.covariates.keys():
            reader.read_column(name, option="reference_level")  # Only validates the column and the level.
        return cls(
            options,
            samples,
            [term for term in terms if not term.condition],
            [term for term in terms if term.condition],
            list(reader.covariates.values()),
            list(adjusters.values()),
            resolve_donors(samples, options.donor, study=study, dropped=dropped),
            study,
        )

    @property
    def donor_name(self) -> str | None:
        """The donor column in use."""
        return None if self.donors is None else str(self.donors.name)

    @property
    def term_names(self) -> list[str]:
        """The values of the `covariate` column in tables of tests."""
        return [term.name for term in self.terms]

    @cached_property
    def screened_variables(self) -> dict[Variable, Role]:
        """Every sample column and measurement that varies and, if it holds groups, repeats; with its assumed role."""
        tested = {covariate.name: covariate for covariate in self.covariates}
        columns = [
            tested[name] if name in tested else self._read_screened_column(name)
            for name in self.samples.columns.drop_duplicates(keep=False)
            if not str(name).endswith("_ontology_term_id")  # CELLxGENE's copy of another column.
        ]
        roles: list[Role] = [
            "demographic" if column.name == self.donor_name else assign_role(column) for column in columns
        ]
        if self.measurements is not None:
            columns += [column for name, column in self.measurements.items() if name not in self.samples]
            roles += ["technical"] * (len(columns) - len(roles))
        return {
            Variable.from_column(column): role
            for column, role in zip(columns, roles, strict=True)
            if 1 < column.nunique() <= (np.inf if is_numeric(column) else min(column.count() - 2, _MAX_SCREENED_LEVELS))
        }

    @cached_property
    def _adjuster_variables(self) -> list[Variable]:
        return [Variable.from_column(column) for column in self.adjusters]

    def drop_adjuster(self, name: str) -> Self:
        """Return the design without its adjustment for the column `name`."""
        adjusters = [column for column in self.adjusters if column.name != name]
        return replace(self, adjusters=adjusters, study=None if name == self.study else self.study)

    def replace_terms(self, terms: list[Term]) -> Self:
        """Return a design that tests `terms` with no adjustment but for the study."""
        adjusters = [column for column in self.adjusters if column.name == self.study]
        return replace(self, terms=terms, conditional_terms=[], adjusters=adjusters)

    def add_measurements(self, table: pd.DataFrame) -> Self:
        """Return the design with numeric columns by sample, such as the log library size, for the confounder screen."""
        table = table.astype(float).reindex(self.samples.index).where(np.isfinite)
        return replace(self, measurements=pd.concat([self.measurements, table], axis="columns"))

    def build_hypothesis(self, term: Term, samples: pd.Index, *further: Variable, strict: bool = False) -> Hypothesis:
        """Encode `term` on `samples`, with `further` adjusters; raise `InputError` if it is not estimable there."""
        rows = self.samples.index.get_indexer(samples)
        adjusters = [*self._adjuster_variables, *further]
        return build_hypothesis(
            term, self.samples.index, rows[rows >= 0], adjusters, self.donors, study=self.study, strict=strict
        )

    def build_hypotheses(self, samples: pd.Index) -> list[Hypothesis]:
        """Encode the terms that are estimable on `samples`."""
        hypotheses = []
        for term in self.terms:
            with suppress(InputError):
                hypotheses.append(self.build_hypothesis(term, samples))
        return hypotheses

    def _read_screened_column(self, name: str) -> pd.Series:
        column = self.samples[name]
        if column.dtype.kind == "O" and not isinstance(column.dtype, pd.CategoricalDtype):
            column = column.astype("str")  # Lists and other objects are not hashable.
        if is_numeric(column) and name != self.donor_name and not has_integer_codes(column):
            return get_sample_column(self.samples, name, option="screen")
        return to_categorical(column)


@dataclass(frozen=True)
class _ColumnReader:
    """Reads columns with the types and levels that the options declare, and collects the tested ones."""

    samples: pd.DataFrame
    options: DesignOptions
    dropped: pd.DataFrame | None
    covariates: dict[str, pd.Series]

    def read_terms(self) -> list[Term]:
        options, terms = self.options, []
        if options.formula:
            from cellchoir.design.formula import parse_formula  # formulaic takes 0.1 s to import.

            terms = parse_formula(options.formula, self.samples, self.read_covariate, self.read_groups)
        # A column that is declared ordinal or categorical, and has no other use, is tested.
        declared = [*options.ordinal_levels, *options.categorical_names]
        declared = [name for name in declared if name not in (*self.covariates, *options.adjust_names)]
        for name in dict.fromkeys([*options.covariate_names, *declared]):
            if all(term.name != name for term in terms):
                terms.append(Term(name, (Variable.from_column(self.read_covariate(name)),)))
        if options.survival_names:
            time, event = get_survival_columns(self.samples, *options.survival_names, dropped=self.dropped)
            if any(term.name == time.name for term in terms):
                raise InputError(f"Column {time.name!r} is the time of survival, so it cannot also be a covariate.")
            self.covariates[time.name] = time
            terms.append(Term(time.name, (Variable.from_column(time),), event=Variable.from_column(event)))
        return terms

    def read_covariate(self, name: str) -> pd.Series:
        return self.covariates.setdefault(name, self.read_column(name, option="covariate"))

    def read_groups(self, name: str) -> pd.Series:
        self.covariates[name] = self.read_column(name, option="covariate", as_groups=True)
        return self.covariates[name]

    def read_adjuster(self, name: str) -> pd.Series:
        """Read integer codes and ordered levels as groups: that adjusts for them whatever they mean."""
        column = self.read_column(name, option="adjust")
        if is_numeric(column) and not has_integer_codes(column):
            return column
        return column if name in self.options.ordinal_levels else to_categorical(column)

    def read_column(self, name: str, *, option: str, as_groups: bool = False) -> pd.Series:
        options, reference = self.options, self.options.reference_levels.get(name)
        as_groups = as_groups or name in options.categorical_names
        if name in options.ordinal_levels and not as_groups:
            column = get_sample_column(self.samples, name, option="ordinal", dropped=self.dropped)
            return apply_ordinal_levels(to_categorical(column), options.ordinal_levels[name])
        samples = self.samples
        if as_groups or (reference is not None and option != "adjust"):
            column = get_sample_column(samples, name, option="categorical", dropped=self.dropped)
            samples = to_categorical(column).to_frame()
        if option == "covariate":
            column = get_covariate_column(samples, name, dropped=self.dropped, is_declared=samples is not self.samples)
        else:
            column = get_sample_column(samples, name, option=option, dropped=self.dropped)
        if is_numeric(column):
            return column
        dtype = self.samples.dtypes.get(name)
        if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and not as_groups and reference is None:
            return column.cat.as_ordered()
        return column.cat.reorder_categories(order_levels(column.cat.categories, reference, column=name))
