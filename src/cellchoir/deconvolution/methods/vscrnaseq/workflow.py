"""From a deconvolution problem to fractions, intervals and virtual transcriptomes."""

import warnings
from numbers import Integral

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import ndtri
from threadpoolctl import threadpool_limits

from cellchoir.deconvolution.method import INTERVAL_LEVEL, Estimate, Problem
from cellchoir.deconvolution.methods.vscrnaseq.density import Model
from cellchoir.deconvolution.methods.vscrnaseq.transcriptome import (
    compute_conditional_means,
    compute_real_profiles,
    correlate_expression,
)
from cellchoir.deconvolution.methods.vscrnaseq.virtual_cells import (
    VirtualCells,
    build_virtual_cells,
    match_weight_genes,
)
from cellchoir.errors import ConvergenceWarning, InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.io.tables.fractions import FractionsSource, read_complete_fractions
from cellchoir.progress import track_step
from cellchoir.weights.intervals import CONFIDENCE_LEVEL, PRIOR_SD, normalize_weights
from cellchoir.weights.result import CellWeights

_MIN_DRAWS = 20
_MAX_PHI = 4.0  # Its half-normal prior has a probability of 6e-5 above this.
_MIN_EXPECTED_FRACTION = 1e-3  # Dirichlet parameters must be positive.


def estimate_fractions(problem: Problem, *, prior: FractionsSource | None = None, draws: int = 400) -> Estimate:
    """Sample each bulk's cell fractions by NUTS, and split its expression among the cell types.

    Parameters
    ----------
    prior
        The fractions to expect, for a tissue that one type dominates: one row, or a row per sample.
    draws
        How many draws each of the four chains keeps.
    """
    weights, bulk, cell_types = problem.weights, problem.bulk.values, problem.reference.cell_types
    assert weights is not None  # The method is registered as needing them.
    if not isinstance(draws, Integral) or draws < _MIN_DRAWS:
        raise InputError(f"draws is {draws!r}, too few to check convergence. Set it to {_MIN_DRAWS} or more.")
    if len(cell_types) < 2:
        raise InputError(
            f"The reference holds only {format_name_list(cell_types)}. Give one with two or more cell types."
        )
    bases, dropped = _build_dirichlet_bases(problem, prior)
    cells = build_virtual_cells(problem, weights)
    values = bulk[cells.genes].to_numpy(dtype=float)
    if len(unexpressed := bulk.index[~values[:, cells.is_signature].any(axis=1)]):
        raise InputError(
            f"No signature gene is expressed in {format_name_list(unexpressed)}. Remove such samples from the bulk."
        )
    labels = [problem.weight_labels[name] for name in cell_types]
    content = weights.get_calibration_factors().loc[labels, "weight"].set_axis(cell_types).rename("content")
    content_sd = _compute_content_sd(weights)[labels].to_numpy()

    from cellchoir.deconvolution.methods.vscrnaseq import sampler  # Its libraries take seconds to import.

    fractions, rna, lower, upper = np.empty((4, len(bulk), len(cell_types)))
    virtual, records = np.empty((len(bulk), *cells.means.shape), dtype=np.float32), []
    means, variances = (np.ascontiguousarray(part[:, cells.is_signature]) for part in (cells.means, cells.variances))
    attenuation = _compute_attenuation(means, variances)
    calibration_shares = _normalize_rows(weights.fractions[labels].mean().to_numpy() * content.to_numpy())
    with track_step("Sampling", total=len(bulk)) as advance, threadpool_limits(1):
        for s, (counts, base) in enumerate(zip(values, bases, strict=True)):
            rng = np.random.default_rng(problem.seed)  # Reseeded, so that results are independent of order.
            unit = means.mean(axis=0).sum() / counts[cells.is_signature].sum()
            y = unit * counts
            model = Model(y[cells.is_signature], means, variances, base, unit * problem.bulk.is_counts)
            posterior = sampler.sample_posterior(model, int(draws), rng)
            r, (alpha, beta, phi) = posterior.fractions, posterior.hyperparameters.mean(axis=0)
            fractions[s], rna[s] = r.mean(axis=0), _normalize_rows(r.mean(axis=0) * content.to_numpy())
            # The posterior omits errors that genes share: attenuation, and this sample's own RNA content.
            shares = _normalize_rows(r * content.to_numpy())
            shares += rng.normal(0, phi**2 * attenuation, (len(r), 1)) * (shares - calibration_shares)
            widened = _normalize_rows(shares.clip(0) / content.to_numpy() * rng.lognormal(0, content_sd, r.shape))
            lower[s], upper[s] = np.quantile(widened, [(1 - INTERVAL_LEVEL) / 2, (1 + INTERVAL_LEVEL) / 2], axis=0)
            split, gamma = compute_conditional_means(
                y, posterior.amounts.mean(axis=0), cells.means, phi**2 * cells.variances
            )
            virtual[s] = 1e6 * _normalize_rows(split)
            records.append((posterior.r_hat, posterior.ess, posterior.n_divergent, alpha, beta, phi, gamma))
            advance(1)

    diagnostics = pd.DataFrame(records, bulk.index, ["r_hat", "ess", "n_divergent", "alpha", "beta", "phi", "gamma"])
    if len(unconverged := bulk.index[diagnostics["r_hat"] > sampler.MAX_R_HAT]):
        message = (
            f"The chains of {format_name_list(unconverged)} did not converge (R-hat > {sampler.MAX_R_HAT}). Raise draws"
        )
        warnings.warn(f"{message}, or merge cell types that are collinear.", ConvergenceWarning, stacklevel=3)
    expression = _build_expression(problem, weights, cells, virtual, fractions)
    unused = "is an artefact, or has no counts in the reference"
    dropped += [Exclusion("gene", gene, "", unused, "artefact") for gene in bulk.columns.difference(cells.genes)]

    def label_values(values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, index=bulk.index.copy(), columns=cell_types.copy())

    return Estimate(
        cell_fractions=label_values(fractions),
        rna_fractions=label_values(rna),
        content=content,
        content_source="taken from the weights",
        lower=label_values(np.minimum(lower, fractions)),
        upper=label_values(np.maximum(upper, fractions)),
        diagnostics=diagnostics,
        expression=expression,
        notes=_build_notes(problem, weights, diagnostics, expression),
        settings={
            "prior": "symmetric" if prior is None else label_values(bases / len(cell_types)).mean().to_dict(),
            "draws": int(draws),
            "chains": sampler.N_CHAINS,
            "n_signature_genes": int(cells.is_signature.sum()),
            "weights_estimator": weights.settings["estimator"],
        },
        dropped=dropped,
    )


def _normalize_rows(amounts: np.ndarray) -> np.ndarray:
    return normalize_weights(amounts, np.ones(amounts.shape[-1]))


def _build_dirichlet_bases(problem: Problem, prior: FractionsSource | None) -> tuple[np.ndarray, list[Exclusion]]:
    """Return what alpha multiplies in each sample's prior. Each row sums to the number of types."""
    samples, cell_types = problem.bulk.values.index, problem.reference.cell_types
    if prior is None:
        return np.ones((len(samples), len(cell_types))), []
    expected, dropped = read_complete_fractions(prior, cell_types, samples, maps=problem.maps, role="the prior")
    if len(missing := samples.difference(expected.index)):
        raise InputError(
            f"The prior has no row for {format_name_list(missing)}. Give a row per sample, or a single unnamed row."
        )
    bases = len(cell_types) * _normalize_rows(np.maximum(expected.loc[samples].to_numpy(), _MIN_EXPECTED_FRACTION))
    return np.ascontiguousarray(bases), [record for record in dropped if record.kind != "sample"]


def _compute_attenuation(means: np.ndarray, variances: np.ndarray) -> float:
    """Return the profiles' error variance over their variance between types, with each gene scaled to its mean.

    Errors in a regression's predictors shrink its slope by about this ratio, however many genes there are. Here they
    scale a sample's distance from the calibration's composition, where the gene efficiencies make the fit exact.
    """
    levels = np.where(means.any(axis=0), means.mean(axis=0) ** 2, np.inf)
    return float((variances.mean(axis=0) / levels).sum() / max((means.var(axis=0) / levels).sum(), 1e-12))


def _compute_content_sd(weights: CellWeights) -> pd.Series:
    """Return the predictive standard deviation of a new sample's log content, by type."""
    log_weights = np.log(weights.sample_weights)
    between = np.sqrt(log_weights.var() * (1 + 1 / log_weights.count())).fillna(0)
    factors = weights.get_calibration_factors()
    of_weight = np.log(factors["upper"] / factors["lower"]) / (2 * ndtri((1 + CONFIDENCE_LEVEL) / 2))
    return np.minimum(np.maximum(between, of_weight), PRIOR_SD)


def _build_expression(
    problem: Problem, weights: CellWeights, cells: VirtualCells, virtual: np.ndarray, fractions: np.ndarray
) -> AnnData:
    reference = problem.reference
    obs = pd.MultiIndex.from_product([problem.bulk.values.index, reference.cell_types], names=["sample", "cell_type"])
    obs = obs.to_frame(index=False).assign(cell_fraction=fractions.ravel())
    names = obs["sample"] + ":" + obs["cell_type"]
    obs.index = pd.Index(names if names.is_unique else names + ":" + obs.index.astype("str"))
    var = pd.DataFrame({"signature": cells.is_signature}, index=cells.genes.rename(None))
    expression = AnnData(virtual.reshape(len(obs), -1), obs=obs, var=var)
    match = match_weight_genes(problem, weights)
    real = {
        "reference": compute_real_profiles(
            problem.cells, reference, var.index, cell_type=problem.cell_type, donor=problem.donor
        ),
        "calibration": match.translate(weights.profiles if weights.mean_cpm is None else weights.mean_cpm),
    }
    # Arrays with their labels beside them, because older readers refuse a column named like T/NK.
    for name, profiles in real.items():
        expression.obsm[f"r_{name}"] = correlate_expression(
            expression, profiles.loc[:, profiles.columns.isin(var.index)]
        ).to_numpy()
        expression.uns[f"{name}_types"] = profiles.index.to_numpy(dtype=object)
    own_types = np.tile(np.arange(len(reference.cell_types)), len(fractions))
    expression.obs["r_real"] = np.asarray(expression.obsm["r_reference"])[np.arange(len(obs)), own_types]
    return expression


def _build_notes(problem: Problem, weights: CellWeights, diagnostics: pd.DataFrame, expression: AnnData) -> list[str]:
    notes = [
        f"The largest R-hat is {diagnostics['r_hat'].max():.3f}, and the smallest effective sample size "
        f"{diagnostics['ess'].min():.0f}.",
        f"The virtual transcriptomes of {expression.n_vars:,} genes correlate with the reference's own profiles at a "
        f"median r of {np.median(expression.obs['r_real']):.2f}.",
    ]
    if len(misfits := diagnostics.index[diagnostics["phi"] > _MAX_PHI]):
        notes.insert(
            0,
            f"The model does not fit {format_name_list(misfits)} (phi above {_MAX_PHI:g}), so their fractions are "
            "unreliable. Calibrate the weights on samples of the same tissue and platform.",
        )
    identified = weights.get_calibration_factors()["identified"]
    if unidentified := [name for name, label in problem.weight_labels.items() if not identified[label]]:
        notes.append(
            f"The weights of {format_name_list(unidentified)} were not identified, so their cell fractions are "
            "uncertain."
        )
    new, old = problem.bulk.values.align(weights.bulk, join="inner")
    if len(reused := new.index[np.isclose(new, old).all(axis=1) & bool(new.shape[1])]):
        notes.append(f"{format_name_list(reused)} calibrated the weights, so the known fractions shape their result.")
    if problem.bulk.lengths is not None:
        notes.append("Gene lengths were not used: the calibration samples show each gene's efficiency in bulk.")
    return notes
