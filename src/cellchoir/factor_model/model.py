"""A fitted multicellular factor model, and its files."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.io import read_elem
from mudata import MuData

from cellchoir.aggregation.studies import ONE_STUDY
from cellchoir.design.columns import to_categorical
from cellchoir.errors import join_words
from cellchoir.factor_model.blocks import TrainingData, build_training_data
from cellchoir.identifiers.genes import get_gene_symbols
from cellchoir.results.conversion import ConvertibleResult, ignore_duplicate_feature_warnings
from cellchoir.results.store import escape_hdf5_key
from cellchoir.stats.variance_explained import compute_sums_of_squares, to_variance_fractions
from cellchoir.views.kinds import EXPRESSION


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FactorModel(ConvertibleResult):
    """Factors that the views share: view = centres + scores x loadings + noise.

    Attributes
    ----------
    scores, score_sd
        Samples x factors: posterior means and standard deviations.
    loadings, loading_sd
        (view, feature) x factors. For genes, the change in natural-log expression per unit of score.
    variance, total_variance, study_variance
        The share of each view's variance, 0..1, that each factor explains alone, and that all do together; and both
        by (study, view).
    elbo, converged
        The evidence lower bound after each iteration, and whether the fit converged.
    factor_evidence
        With `n_factors="auto"`, each residual component's strength beside its threshold.
    outliers
        The samples that would have taken a factor from a program. They have scores, but no part in the loadings.
    samples
        The sample-level columns.
    views, view_kinds
        Each view as it was fitted, on the samples that have it; and whether it is "expression", "composition" or a
        user's "table".
    batch_effects, scales, centres, noise_precision
        By (view, feature). The batch's effect is subtracted and the rest divided by the scale, which gives `views`.
        All but the first have a column per study. With precision weights, the noise is that of an average profile.
    profile_weights, residual_variance, sampling_variances
        With precision weights, a value's noise variance is its sampling variance (by view, as `views`) plus its gene's
        residual variance (as `centres`) over its profile's weight (samples x views, of mean 1).
    depth_corrections, mean_cpm, dispersion
        By weighted view: what the fit added to `views` to remove the bias of small counts, and the genes x studies
        parameters from which that follows.
    score_precision
        Studies x factors: the prior precision of the scores.
    preparation
        What `build_views` recorded: `profiles`, `cell_counts`, `markers`, `genes`, `tmm_reference`, `normalisation`.
    analyses
        The further tables of `find_programs`, by name. Each is saved as `<name>.tsv`.
    """

    KIND: ClassVar[str] = "programs"
    STORE: ClassVar[str] = "model.h5mu"

    scores: pd.DataFrame
    score_sd: pd.DataFrame
    loadings: pd.DataFrame
    loading_sd: pd.DataFrame
    variance: pd.DataFrame
    total_variance: pd.Series
    study_variance: pd.DataFrame
    elbo: np.ndarray
    converged: bool
    factor_evidence: pd.DataFrame | None = None
    outliers: list[str] = field(default_factory=list)
    samples: pd.DataFrame
    views: dict[str, pd.DataFrame]
    view_kinds: dict[str, str]
    batch_effects: pd.DataFrame | None = None
    scales: pd.DataFrame
    centres: pd.DataFrame
    noise_precision: pd.DataFrame
    score_precision: pd.DataFrame
    profile_weights: pd.DataFrame | None = None
    residual_variance: pd.DataFrame | None = None
    sampling_variances: dict[str, pd.DataFrame] = field(default_factory=dict)
    depth_corrections: dict[str, pd.DataFrame] = field(default_factory=dict)
    mean_cpm: dict[str, pd.DataFrame] = field(default_factory=dict)
    dispersion: dict[str, pd.DataFrame] = field(default_factory=dict)
    preparation: dict[str, pd.DataFrame] = field(default_factory=dict)
    analyses: dict[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def cell_types(self) -> list[str]:
        """The views whose features are genes."""
        return [name for name, kind in self.view_kinds.items() if kind == EXPRESSION]

    @property
    def has_sparse_loadings(self) -> bool:
        """Whether the loadings had a spike-and-slab prior."""
        return bool(self.settings.get("sparse_loadings"))

    @property
    def studies(self) -> pd.Series:
        """Each sample's study."""
        if self.settings["study"] is None:
            return pd.Series(ONE_STUDY, self.samples.index)
        return to_categorical(self.samples[self.settings["study"]]).astype("str")

    @property
    def genes(self) -> pd.DataFrame:
        """The genes of the expression views, with the atlas's annotation columns."""
        names = self.loadings.loc[self.cell_types].index.unique("feature")
        return self.preparation.get("genes", pd.DataFrame()).reindex(names)

    def symbols(self, features: pd.Index) -> pd.Index:
        """Return display names of features: from the atlas's column of gene symbols, where it has one."""
        symbols = self._gene_symbols.reindex(features)
        return pd.Index(symbols.where(symbols.notna(), features.to_numpy()), name=features.name)

    @cached_property
    def _gene_symbols(self) -> pd.Series:
        genes = self.preparation.get("genes", pd.DataFrame())
        return pd.Series(get_gene_symbols(genes), genes.index, "str")

    def centred(self, view: str) -> pd.DataFrame:
        """Return a view less its centres: what the factors explain."""
        values = self.views[view]
        return values - self.centres.loc[view].T.loc[self.studies[values.index]].to_numpy()

    def get_training_data(self) -> TrainingData:
        """Return the arrays that the factors were fitted to, for refits."""
        codes = pd.Series(self.centres.columns.get_indexer(self.studies), self.scores.index)
        data = build_training_data(self.views, self.depth_corrections, self.sampling_variances, codes)
        return replace(data, outliers=self.scores.index.get_indexer(pd.Index(self.outliers)).tolist())

    def compute_residuals(self, view: str, factors: Sequence[str] | pd.Index) -> tuple[pd.DataFrame, np.ndarray]:
        """Return what the centres and `factors` leave of a view as it was fitted, and each value's noise precision."""
        values, columns = self.centred(view) + self.depth_corrections.get(view, 0), list(factors)
        values -= self.scores.loc[values.index, columns].to_numpy() @ self.loadings.loc[view][columns].to_numpy().T
        studies = self.studies[values.index]
        if view not in self.sampling_variances or self.residual_variance is None or self.profile_weights is None:
            precision = self.noise_precision.loc[view][studies].to_numpy().T
        else:
            weights = self.profile_weights.loc[values.index, [view]].to_numpy()
            residual_variance = self.residual_variance.loc[view][studies].to_numpy().T
            precision = 1 / (self.sampling_variances[view].to_numpy() + residual_variance / weights)
        return values, np.where(np.isnan(precision) | values.isna(), 0, precision)

    def compute_variance_explained(self, view: str, factors: Sequence[str]) -> float:
        """Return the fraction of a view's variance that `factors` explain together, by the rule of `variance`."""
        (values, precision), columns = self.compute_residuals(view, []), list(factors)
        scores, loadings = (
            self.scores.loc[values.index, columns].to_numpy(),
            self.loadings.loc[view][columns].to_numpy(),
        )
        is_weighted, sums = view in self.sampling_variances, np.zeros(len(columns) + 2)
        for rows in values.groupby(self.studies).indices.values():
            y, weights = values.to_numpy()[rows], precision[rows] if is_weighted else None
            sums += compute_sums_of_squares(y, scores[rows], loadings, weights, recentre=is_weighted)
        return float(to_variance_fractions(sums)[-1])

    def describe_methods(self) -> list[str]:
        """Return the sentences of a methods paragraph that describe the fit."""
        settings, (sample_count, rank) = self.settings, self.scores.shape
        if source := settings.get("imported_from"):
            return [f"The factors were fitted by MOFA (Argelaguet et al. 2018) and read from {source}."]
        sentences = []
        if nuisance := [name for name in (settings["batch"], *settings.get("regress_out", ())) if name]:
            sentences.append(f"The effect of {join_words(nuisance)} was regressed out of each feature.")
        if settings["study"]:
            sentences.append(
                "Each study was prepared and centred alone, and had its own noise and prior variance of each factor."
            )
        sentences.append(
            "Group factor analysis with automatic relevance determination (Argelaguet et al. 2018) was fitted by "
            f"variational inference with {rank} factors on {sample_count} samples."
        )
        if self.sampling_variances:
            sentences.append(
                "Each value was weighted by its precision, which followed from its expected count, its profile's "
                "number of cells, and estimated variances of its gene and its profile."
            )
        if self.outliers:
            sentences.append(f"The loadings were estimated without the outlying {join_words(self.outliers)}.")
        if self.has_sparse_loadings:
            sentences.append("The loadings had a spike-and-slab prior.")
        if settings["n_factors"] == "auto":
            # Models stored before `weighting` existed were selected by another test.
            test = "Parallel analysis with split-half validation" if "weighting" in settings else "A sign-flip test"
            sentences.append(f"{test} selected the number of factors.")
        return sentences

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that `save` writes."""
        variance = (
            self.study_variance.swaplevel() if len(self.score_precision) > 1 else self.study_variance.droplevel(0)
        )
        labelled = {"scores": self.scores, "score_sd": self.score_sd, "loadings": self.loadings, "variance": variance}
        tables = {name: table.reset_index() for name, table in labelled.items()}
        if self.factor_evidence is not None:
            tables["factor_evidence"] = self.factor_evidence
        if self.profile_weights is not None:
            tables["profile_weights"] = (
                self.profile_weights.rename_axis(columns="view").stack().dropna().rename("weight").reset_index()
            )
        return tables | super().tables()

    def to_anndata(self) -> AnnData:
        """Return the scores as `X` and the sample-level columns as `obs`.

        `varm["loadings"]` is factors x features, and the rows of `uns["features"]` name those by view and feature.
        `varm["variance"]` is factors x views, which `uns["views"]` names.
        """
        scores = super().to_anndata()
        scores.obsm.pop("profile_weights", None)  # Its columns are views, whose names HDF5 may not take.
        scores.varm["loadings"], scores.varm["variance"] = (
            t.to_numpy(copy=True).T for t in (self.loadings, self.variance)
        )
        scores.uns["features"] = self.loadings.index.to_frame(index=False).rename(index=str)
        scores.uns["views"] = list(self.variance.index)
        return scores

    def to_mudata(self) -> MuData:
        """Return the views as modalities, with the model in the slots that muon uses.

        The scores are in `obsm["X_mofa"]` and the loadings in `varm["LFs"]`. `uns["mofa"]["variance"]` has the variance
        explained in percent, by view and, if there are several, by study. A `/` in a view's name becomes `%2F`, so that
        the result can be written.
        """
        return self._build_mudata(self.samples.copy())

    def _build_mudata(self, samples: pd.DataFrame) -> MuData:
        modalities = {
            escape_hdf5_key(name): AnnData(table.to_numpy(copy=True), table[[]], pd.DataFrame(index=table.columns))
            for name, table in self.views.items()
        }
        with ignore_duplicate_feature_warnings():
            container = MuData(modalities, obs=samples)
        container.obsm["X_mofa"] = self.scores.loc[container.obs_names].to_numpy(copy=True)
        container.varm["LFs"] = self.loadings.to_numpy(copy=True)
        percent, variance = 100 * self.study_variance[self.scores.columns], dict[str, Any]()
        for view in self.views:
            by_study = {
                escape_hdf5_key(name): row.to_numpy() for name, row in percent.xs(view, level="view").iterrows()
            }
            variance[escape_hdf5_key(view)] = by_study if len(by_study) > 1 else by_study.popitem()[1]
        container.uns["mofa"] = {"variance": variance}
        return container

    def write_files(self, folder: Path) -> None:
        """Write `model.h5mu` as `to_mudata` gives it, with all other fields in its `uns`, and the tables."""
        samples = {escape_hdf5_key(str(name)): _to_hdf5_column(column) for name, column in self.samples.items()}
        with ignore_duplicate_feature_warnings():
            self._build_mudata(pd.DataFrame(samples, self.samples.index)).write(folder / self.STORE)
        super().write_files(folder)

    def _get_stored_fields(self) -> dict[str, Any]:
        return {name: value for name, value in super()._get_stored_fields().items() if name != "views"}

    @classmethod
    def _read_fields(cls, file: h5py.File) -> dict[str, Any]:
        fields = super()._read_fields(file)
        modalities: dict[str, Any] = {
            name: read_elem(file["mod"][escape_hdf5_key(name)]) for name in fields["view_kinds"]
        }
        return fields | {"views": {name: modality.to_df() for name, modality in modalities.items()}}


def name_factors(factor_count: int) -> pd.Index:
    """Return the labels Factor1, Factor2, ..."""
    return pd.Index([f"Factor{k + 1}" for k in range(factor_count)], dtype="str")


def tabulate_variance(
    sums_of_squares: np.ndarray, studies: pd.Index, views: Sequence[str]
) -> tuple[pd.DataFrame, pd.Series, pd.DataFrame]:
    """Return `variance`, `total_variance` and `study_variance` from sums of shape (studies, views, K + 2)."""
    names, factors = pd.Index(views, name="view"), name_factors(sums_of_squares.shape[-1] - 2)
    pooled, by_study = to_variance_fractions(sums_of_squares.sum(axis=0)), to_variance_fractions(sums_of_squares)
    return (
        pd.DataFrame(pooled[:, :-1], names, factors),
        pd.Series(pooled[:, -1], names, name="total"),
        pd.DataFrame(np.concatenate(by_study), pd.MultiIndex.from_product([studies, names]), [*factors, "total"]),
    )


def _to_hdf5_column(column: pd.Series) -> pd.Series:
    """Keep numbers and Booleans, and convert any other column to categories of text."""
    if column.dtype.kind in "biuf":
        return column.astype(float) if column.dtype.kind == "f" else column
    return column.cat.rename_categories(str) if column.dtype == "category" else column.astype("str").astype("category")
