"""A Tucker decomposition with ICA rotation, in the manner of scITD, to compare the factor model with."""

import warnings
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from cellchoir.aggregation.profiles import Profiles
from cellchoir.aggregation.pseudobulk import load_profiles
from cellchoir.aggregation.studies import Studies
from cellchoir.design.associations import compute_associations, select_testable
from cellchoir.design.columns import is_numeric
from cellchoir.design.specification import Design
from cellchoir.errors import InputError
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.extras import import_extra
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.genes import match_genes
from cellchoir.io.single_cell.atlas import AtlasSource
from cellchoir.options import document_parameters
from cellchoir.programs.analysis import Analysis, AnalysisContext, Tables
from cellchoir.programs.embeddings import compare_embeddings, silhouettes
from cellchoir.results.base import TableResult
from cellchoir.stats.variable_genes import compute_normalised_variance
from cellchoir.views.normalisation import compute_log_cpm

_GENE_PATTERNS_PER_FACTOR = 3
_MIN_COMPLETE_SHARE = 0.5


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Tucker(TableResult):
    """`scores` (samples x factors), `loadings` ((view, feature) x factors), `variance` by factor, and `dropped`."""

    KIND: ClassVar[str] = "tucker"

    scores: pd.DataFrame
    loadings: pd.DataFrame
    variance: pd.Series


@document_parameters
def tucker(model: FactorModel, profiles: AtlasSource, *, n_factors: int | None = None, seed: int = 0) -> Tucker:
    """Decompose the tensor of samples x genes x cell types, on the samples and genes of a model.

    Every cell type gets the genes of all views. A tensor cannot have missing values, so samples that lack a cell type
    are excluded, after excluding the rarest types until half of the samples are complete. Needs the `ml` extra.

    Parameters
    ----------
    model, profiles
        A model of one study, and the profiles that its views were built from.
    n_factors
        By default as many as the model has, and at least two.
    """
    return fit_tucker(model, load_profiles(profiles), n_factors=n_factors, seed=seed)


def fit_tucker(model: FactorModel, profiles: Profiles, *, n_factors: int | None, seed: int) -> Tucker:
    """Decompose validated profiles; see `tucker`."""
    decomposition = import_extra("tensorly.decomposition", extra="ml")
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    if "profiles" not in model.preparation or model.settings["study"] is not None:
        raise InputError("The Tucker comparison needs a model of one study, with views from build_views.")
    views = sorted(model.cell_types, key=lambda view: -len(model.views[view]))
    samples = model.views[views[0]].index
    kept: list[str] = []
    for view in views:
        complete = samples.intersection(model.views[view].index)
        if not kept or len(complete) >= max(_MIN_COMPLETE_SHARE * len(model.samples), 4):
            kept, samples = [*kept, view], complete
    n_factors = min(max(model.scores.shape[1], 2), len(samples) - 1) if n_factors is None else n_factors
    if not 0 < n_factors < len(samples):
        raise InputError(
            f"n_factors is {n_factors}, but {len(samples)} complete samples allow 1 to {len(samples) - 1}."
        )

    genes = model.loadings.loc[kept].index.unique("feature")
    tensor = np.stack([_build_tensor_slice(model, profiles, view, samples, genes) for view in kept], axis=-1)
    ranks = [n_factors, min(_GENE_PATTERNS_PER_FACTOR * n_factors, n_factors * len(kept), len(genes))]
    (core, (scores, patterns)), _ = decomposition.partial_tucker(
        tensor, ranks, modes=[0, 1], svd="randomized_svd", random_state=seed
    )
    loadings = np.einsum("kpv,gp->vgk", core, patterns).reshape(-1, n_factors)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # ICA of pure noise cannot converge.
        unmixing = FastICA(n_factors, random_state=seed, max_iter=1000).fit(loadings).components_
    scores, loadings = scores @ np.linalg.inv(unmixing), loadings @ unmixing.T
    scale = scores.std(axis=0) * np.where((loadings**3).sum(axis=0) < 0, -1, 1)
    scores, loadings = scores / scale, loadings * scale
    variance = (scores**2).sum(axis=0) * (loadings**2).sum(axis=0) / (tensor**2).sum()
    order, factors = np.argsort(-variance), [f"Tucker{k + 1}" for k in range(n_factors)]
    features = pd.MultiIndex.from_product([kept, genes], names=["view", "feature"])
    rare_types, incomplete_samples = [v for v in views if v not in kept], model.samples.index.difference(samples)
    return Tucker(
        scores=pd.DataFrame(scores[:, order], samples, factors),
        loadings=pd.DataFrame(loadings[:, order], features, factors),
        variance=pd.Series(variance[order], factors, name="variance"),
        dropped=concat_exclusions(
            tabulate_exclusions("Tucker cell type", rare_types, "too many samples lack it", "too_few_samples"),
            tabulate_exclusions("Tucker sample", incomplete_samples, "lacks a cell type", "missing_values"),
        ),
    )


def _build_tensor_slice(
    model: FactorModel, profiles: Profiles, view: str, samples: pd.Index, genes: pd.Index
) -> np.ndarray:
    """Return samples x genes, each gene centred and scaled to the root of its normalised variance."""
    rows = pd.MultiIndex.from_frame(profiles.obs[["cell_type", "sample"]]).get_indexer([(view, s) for s in samples])
    match = match_genes(profiles.genes, model.genes, names=("the profiles", "the model"), min_shared=1)
    columns = match.get_indices(genes, profiles.genes.index)
    if (rows < 0).any() or (columns < 0).any():
        raise InputError(
            f"The profiles lack samples or genes of view {view!r}. Give those that the model was built from."
        )
    prior_cpm = model.preparation["normalisation"].loc[view, "prior_cpm"].iloc[0]
    sizes = model.preparation["profiles"].loc[view].loc[samples, "library_size"].to_numpy()
    counts = profiles.get_counts(rows, columns) * profiles.get_measured_genes(view)[columns]
    values = compute_log_cpm(counts, sizes, prior_cpm) - np.log(prior_cpm)
    weights = np.sqrt(compute_normalised_variance(values)) / np.maximum(values.std(axis=0), 1e-6)
    return np.asarray((values - values.mean(axis=0)) * weights)


@dataclass(frozen=True, kw_only=True)
class TuckerAnalysis(Analysis):
    """The Tucker decomposition beside the factor model."""

    TITLE = "Tucker decomposition"
    CAPTIONS: ClassVar = {
        "tucker_associations": "The Tucker factors against the covariates, on the samples that have every cell type.",
        "silhouette_tests": "The difference in silhouette width between the two methods, by group.",
    }
    METHODS_TEXT = "A Tucker decomposition with ICA rotation (Mitchel et al. 2022) was compared by silhouette widths."
    SETTINGS = ("tucker",)

    tucker: bool = False

    def is_requested(self) -> bool:
        """Return the `tucker` option."""
        return self.tucker

    def validate(self, design: Design, studies: Studies | None) -> None:
        """Require the `ml` extra and the profiles of one study."""
        import_extra("tensorly", extra="ml")
        if studies is None or studies.column:
            raise InputError("The Tucker comparison needs the profiles of one study. Run it on each atlas alone.")

    def run(self, context: AnalysisContext) -> Tables:
        """Decompose, test the Tucker factors, and compare how well both methods separate each covariate's groups."""
        assert context.studies is not None
        model = context.model
        result = fit_tucker(model, context.studies.first, n_factors=None, seed=context.seed)
        design, untested = select_testable(
            context.design, result.scores.index, where="the samples of the Tucker decomposition"
        )
        tables = {
            "tucker_scores": result.scores.reset_index(),
            "tucker_loadings": result.loadings.reset_index(),
            "tucker_associations": compute_associations(result.scores, design),
            "dropped": concat_exclusions(result.dropped, untested),
        }
        embeddings = {"cellchoir": model.scores, "Tucker": result.scores}
        groups = [column for column in design.covariates if not is_numeric(column) and model.scores.shape[1]]
        if widths := {column.name: silhouettes(embeddings, column) for column in groups}:
            tests = {
                name: compare_embeddings(table, embeddings, donors=design.donors) for name, table in widths.items()
            }
            for name, parts in (("silhouettes", widths), ("silhouette_tests", tests)):
                tables[name] = pd.concat(parts, names=["covariate"]).reset_index(0).reset_index(drop=True)
        return tables
