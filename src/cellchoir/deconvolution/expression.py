"""Expression per cell type and sample, its reliability on held-out donors, and tests within cell types."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.linalg import null_space

from cellchoir.deconvolution.method import Problem
from cellchoir.deconvolution.profiles import shrink_profiles
from cellchoir.errors import InputError, format_name_list
from cellchoir.results.store import escape_hdf5_key
from cellchoir.stats.correlation import compute_correlation
from cellchoir.stats.multiple_testing import MAX_FDR, adjust_p_values
from cellchoir.stats.type_expression import compute_residuals, fit_type_effects, split_expression
from cellchoir.weights.preprocessing import is_artefact

if TYPE_CHECKING:
    from cellchoir.design.hypotheses import Hypothesis
    from cellchoir.design.specification import Design

MAX_VALUE_COUNT = 10**9  # 4 GB.
MIN_DONORS, _MAX_DONORS, _MIN_CELLS = 6, 60, 10
_MIN_TESTED_SHARE, _MIN_TESTED_READS, _MIN_TESTED_CPM = 0.25, 10, 2.0
_LOG_PSEUDOCOUNT = 10  # Counts per million.
_RELIABILITY_KEYS = ("reliability", "reliability_bulk", "reliability_ratio")
_TEST_COLUMNS = [
    "covariate",
    "level",
    "baseline",
    "cell_type",
    "gene",
    "rna_share",
    "effect",
    "standard_error",
    "p_value",
]


class _Mixtures(NamedTuple):
    """The arguments of `split_expression`, on the genes that the reference expresses."""

    cpm: np.ndarray
    read_sizes: np.ndarray
    rna: np.ndarray
    profiles: np.ndarray

    def compute_shares(self) -> np.ndarray:
        """Return each type's share of each gene's RNA at the mean composition."""
        amounts = self.rna.mean(axis=0)[:, None] * self.profiles
        return np.asarray(amounts / amounts.sum(axis=0))


def estimate_expression(problem: Problem, rna_fractions: pd.DataFrame) -> AnnData:
    """Return the bulk's counts per million as `X`, with a layer for each cell type.

    `varm` holds genes x types: `rna_share` at the mean composition, and the `reliability` of the layers beside that of
    two baselines. `uns["cell_types"]` has the types' labels, in the order of those columns.
    """
    gene_indices, mixtures = _align_mixtures(problem, rna_fractions)
    genes, cell_types = problem.reference.genes.index[gene_indices].rename(None), problem.reference.cell_types
    if (size := mixtures.cpm.size * len(cell_types)) > MAX_VALUE_COUNT:
        raise InputError(
            f"expression would hold {size:,} values (samples x genes x cell types), and the limit is "
            f"{MAX_VALUE_COUNT:,}. Split the bulk into sets of samples, or merge cell types."
        )
    keys = [escape_hdf5_key(name) for name in cell_types]
    tables = [mixtures.compute_shares(), *_cross_validate_donors(problem, gene_indices, mixtures)]
    return AnnData(
        mixtures.cpm.astype(np.float32),
        obs=pd.DataFrame(index=rna_fractions.index.rename(None)),
        var=pd.DataFrame(index=genes),
        layers=dict(zip(keys, split_expression(*mixtures), strict=True)),
        varm={
            key: pd.DataFrame(table.T, genes, keys)
            for key, table in zip(("rna_share", *_RELIABILITY_KEYS), tables, strict=True)
        },
        uns={"cell_types": cell_types.to_numpy(dtype=object)},
    )


def compute_expression_tests(problem: Problem, rna_fractions: pd.DataFrame, design: Design) -> pd.DataFrame:
    """Test each contrast within each cell type, for the genes of which the type holds a quarter of the RNA or more.

    `effect` and `standard_error` are in log2. `p_adjusted` is over all rows of a covariate.
    """
    gene_indices, (cpm, read_sizes, rna, profiles) = _align_mixtures(problem, rna_fractions)
    is_expressed = cpm.mean(axis=0) >= max(_MIN_TESTED_READS * np.median(read_sizes), _MIN_TESTED_CPM)
    mixtures = _Mixtures(cpm[:, is_expressed], read_sizes, rna, profiles[:, is_expressed])
    residuals = compute_residuals(mixtures.cpm, rna, mixtures.profiles, max(np.median(read_sizes), _MIN_TESTED_CPM / 2))
    shares = mixtures.compute_shares()
    is_tested = shares >= _MIN_TESTED_SHARE
    type_indices, tested_genes = is_tested.nonzero()
    labels = {
        "cell_type": problem.reference.cell_types[type_indices],
        "gene": problem.reference.genes.index[gene_indices[is_expressed][tested_genes]],
        "rna_share": shares[is_tested],
    }
    tables = []
    for hypothesis in design.build_hypotheses(rna_fractions.index):
        rows = rna_fractions.index.get_indexer(hypothesis.samples)
        for level, baseline, weights in hypothesis.contrasts if hypothesis.survival is None else ():
            tested, contrasts = _build_error_contrasts(hypothesis, weights)
            if len(contrasts) > 1:
                fit = fit_type_effects(residuals[rows], rna[rows], mixtures.profiles, tested, contrasts)
                values = fit.effects / np.log(2), fit.standard_errors / np.log(2), fit.p_values
                columns = dict(zip(_TEST_COLUMNS[-3:], (value[is_tested] for value in values), strict=True))
                tables.append(
                    pd.DataFrame(labels | columns).assign(covariate=hypothesis.name, level=level, baseline=baseline)
                )
    table = pd.concat(tables)[_TEST_COLUMNS] if tables else pd.DataFrame(columns=_TEST_COLUMNS, dtype=float)
    table = table.sort_values(["covariate", "p_value"], kind="stable", ignore_index=True)
    return table.assign(
        p_adjusted=table.groupby("covariate")["p_value"].transform(lambda p: adjust_p_values(p.to_numpy()))
    )


def describe_expression(expression: AnnData, tests: pd.DataFrame | None) -> list[str]:
    """Summarize the result of `estimate_expression` and of `compute_expression_tests`, in at most two lines."""
    model, bulk, ratio = (pd.DataFrame(expression.varm[key]).mean().mean() for key in _RELIABILITY_KEYS)
    lines = [
        f"Expression per cell type was not validated, which needs {MIN_DONORS} reference donors (--donor)."
        if np.isnan(model)
        else f"On held-out donors, expression per cell type has a mean r of {model:.2f} with the truth (the bulk "
        f"itself: {bulk:.2f}; the bulk over its fitted mixture: {ratio:.2f})."
    ]
    if tests is not None and len(tests):
        counts = tests[tests["p_adjusted"] < MAX_FDR].groupby("cell_type")["gene"].nunique().nlargest(4)
        found = ", ".join(f"{count:,} in {name}" for name, count in counts.items()) or "none"
        covariates = format_name_list(tests["covariate"].unique())
        lines.append(f"Genes that change with {covariates} within a cell type, at {MAX_FDR:.0%} FDR: {found}.")
    return lines


def _align_mixtures(problem: Problem, rna_fractions: pd.DataFrame) -> tuple[np.ndarray, _Mixtures]:
    """Return the genes' indices in the reference, and the bulk and profiles per million of these genes' counts."""
    reference, bulk = problem.reference, problem.bulk.values.loc[rna_fractions.index]
    indices = reference.genes.index.get_indexer(bulk.columns)
    is_used = (reference.measured.all(axis=0) & reference.profiles.any(axis=0) & ~is_artefact(reference.genes))[indices]
    indices, counts = indices[is_used], bulk.to_numpy(dtype=float)[:, is_used]
    shares, read_sizes = reference.profiles[:, indices], 1e6 / counts.sum(axis=1)
    coverage = shares.sum(axis=1)
    to_cpm = 1e6 / coverage[:, None]
    variances = reference.profile_variances[:, indices] * to_cpm**2
    profiles, _ = shrink_profiles(shares * to_cpm, variances, reference.totals * coverage)
    rna = np.maximum(rna_fractions[reference.cell_types].to_numpy() * coverage, 1e-9)
    rna /= rna.sum(axis=1, keepdims=True)
    return indices, _Mixtures(counts * read_sizes[:, None], read_sizes * problem.bulk.is_counts, rna, profiles)


def _cross_validate_donors(problem: Problem, gene_indices: np.ndarray, mixtures: _Mixtures) -> np.ndarray:
    """Return the correlation across held-out donors with their true log expression, as (3, n_types, n_genes).

    Each donor's profiles are mixed at the composition of one of the bulk samples, and split with the profiles of the
    other half of the donors. The first axis follows `_RELIABILITY_KEYS`. Types with too few donors are NaN.
    """
    reference = problem.reference
    groups = reference.groups[(reference.groups["n_cells"] >= _MIN_CELLS) & (reference.groups["total"] > 0)]
    donors = groups.groupby("donor")["n_cells"].sum().nlargest(_MAX_DONORS).index
    correlations = np.full((len(_RELIABILITY_KEYS), *mixtures.profiles.shape), np.nan)
    if len(donors) < MIN_DONORS:
        return correlations
    rna = mixtures.rna[np.linspace(0, len(mixtures.rna) - 1, len(donors)).round().astype(int)]
    groups = groups[groups["donor"].isin(donors)]
    truths = np.tile(mixtures.profiles[:, None].astype(np.float32), (1, len(donors), 1))
    is_observed = np.zeros(truths.shape[:2], dtype=bool)
    for k, name in enumerate(reference.cell_types):
        rows = groups.index[groups["cell_type"] == name].to_numpy()
        columns, counts = donors.get_indexer(groups.loc[rows, "donor"]), reference.get_sums(rows, gene_indices)
        truths[k, columns] = 1e6 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        is_observed[k, columns] = True
    cpm = np.einsum("dk,kdg->dg", rna, truths)
    estimates, halves = np.empty((2, *truths.shape), dtype=np.float32), np.arange(len(donors)) % 2
    for fold in (halves == 0, halves == 1):
        profiles = truths[:, ~fold].mean(axis=1) + 1e-3 * mixtures.profiles
        estimates[0][:, fold] = split_expression(cpm[fold], np.zeros(fold.sum()), rna[fold], profiles)
        estimates[1][:, fold] = profiles[:, None] * cpm[fold] / (rna[fold] @ profiles)
    for k, rows in enumerate(is_observed):
        if rows.sum() >= MIN_DONORS:
            logs = np.log(np.stack([truths[k], estimates[0, k], cpm, estimates[1, k]])[:, rows].mT + _LOG_PSEUDOCOUNT)
            # The halves predict each other, so the difference of their means would bias r downwards.
            for half in np.unique(halves[rows]):
                logs[..., halves[rows] == half] -= logs[..., halves[rows] == half].mean(axis=2, keepdims=True)
            correlations[:, k] = np.where(
                np.ptp(logs[0], axis=1) > 1e-6, compute_correlation(logs[1:], logs[0]), np.nan
            )
    return correlations


def _build_error_contrasts(hypothesis: Hypothesis, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the column whose coefficient is the contrast, and rows that cancel the other columns and the donors.

    A contrast that varies within donors is tested within them. For any other, each donor's samples are averaged.
    """
    nuisance, columns = np.split(hypothesis.matrix, [-hypothesis.tested_count], axis=1)
    tested, nuisance = columns @ weights / (weights @ weights), np.hstack([nuisance, columns @ null_space([weights])])
    if hypothesis.donors is None:
        return tested, null_space(nuisance.T).T
    indicators = pd.get_dummies(hypothesis.donors.astype("str")).to_numpy(dtype=float)
    within = null_space(np.hstack([nuisance, indicators]).T).T
    if np.linalg.norm(within @ tested) > 1e-8 * np.linalg.norm(tested):
        return tested, within
    averaging = (indicators / indicators.sum(axis=0)).T
    return tested, null_space((averaging @ nuisance).T).T @ averaging
