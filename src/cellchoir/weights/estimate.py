"""`cell_weights`: from cells and bulk samples of known composition to the RNA content of each cell type."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from cellchoir.errors import InputError
from cellchoir.exclusions import concat_exclusions
from cellchoir.io.single_cell.atlas import AtlasOptions, AtlasSource
from cellchoir.io.tables.bulk import BulkSource
from cellchoir.io.tables.fractions import FractionsSource
from cellchoir.io.tables.mappings import MappingSource
from cellchoir.io.tables.samples import TableSource
from cellchoir.io.tables.sheet import FilePath
from cellchoir.options import document_parameters, select_options
from cellchoir.progress import track_step
from cellchoir.weights import cell_fits
from cellchoir.weights.calibration import Calibration, CalibrationOptions, read_calibration
from cellchoir.weights.intervals import (
    REASONS,
    Uncertainty,
    check_identifiability,
    compute_intervals,
    normalize_weights,
)
from cellchoir.weights.profile_fit import fit_profiles
from cellchoir.weights.result import CellWeights
from cellchoir.weights.signature import (
    SIGNATURE_SIZES,
    count_ranked_genes,
    evaluate_reconstitution,
    rank_genes,
    select_signature_size,
)

type Estimator = Literal["profiles", "cells"]

_SENSITIVITY_SIZES, _SENSITIVITY_FITS = (50, 100, 200), 200


@document_parameters
def cell_weights(
    reference: AtlasSource,
    bulk: BulkSource | Sequence[FilePath],
    known_fractions: FractionsSource,
    *,
    cell_type: str,
    estimator: Estimator = "profiles",
    drop_outliers: bool = False,
    gene_lengths: TableSource | pd.Series | None = None,
    layer: str | None = None,
    labels: TableSource | None = None,
    transcripts: MappingSource | None = None,
    gene_map: MappingSource | None = None,
    label_map: MappingSource | None = None,
    seed: int = 0,
) -> CellWeights:
    """Learn how much RNA a cell of each type holds, from bulk samples whose cell fractions are known.

    Parameters
    ----------
    reference
        Raw counts of single cells: an AnnData, or an .h5ad file, which is streamed. Its depths are not used.
        The profiles of an aggregated atlas stand in for cells.
    bulk
        Counts, CPM or TPM: files of genes x samples, or a DataFrame of samples x genes. One sample is enough.
    known_fractions
        Samples x cell types, as fractions or percentages. One row, or a dict by type, stands for all samples. Types
        that the reference lacks are left out, up to a quarter of a sample.
    estimator
        "profiles" fits the types' mean profiles, on a log scale and corrected for their noise. "cells" averages the
        weights of single cells, as Tejima et al. (2024) do; it is biased where cells are shallow.
    drop_outliers
        First remove the genes on which bulk and reference disagree most, until they correlate above 0.9. The weights
        then count the RNA of the remaining genes.
    gene_lengths
        By gene. They correct for read counts that grow with length. A length column of a count table is used too.
    label_map
        Two columns that translate the known fractions' labels into the reference's.

    Returns
    -------
    The weights with 90% intervals, scaled so that the mean cell of the calibration samples weighs 1.

    Raises
    ------
    InputError
        If the bulk holds logs, too few genes are shared, or the fractions do not match the reference's types.

    Examples
    --------
    >>> import cellchoir as cc
    >>> data = cc.simulate.simulate_mixtures(content={"big": 3, "small": 1}, n_samples=1, n_genes=200, n_cells=50)
    >>> weights = cc.cell_weights(data.reference, data.bulk, data.cell_fractions, cell_type="cell_type").weights
    >>> round(weights.loc["big", "weight"] / weights.loc["small", "weight"])
    3
    """
    atlas_options, options = select_options(AtlasOptions, locals()), select_options(CalibrationOptions, locals())
    if estimator not in get_args(Estimator.__value__):
        raise InputError(f"There is no estimator {estimator!r}. Set estimator to 'profiles' or 'cells'.")
    rng = np.random.default_rng(seed)
    with atlas_options.open(reference) as cells:
        is_aggregated = bool(cells.count_cells_per_row().max() > 1)
        if is_aggregated and estimator == "cells":
            raise InputError(
                f"{cells.name} is already aggregated (obs has n_cells), and the estimator 'cells' weighs single cells. "
                "Give the atlas of cells, or set estimator to 'profiles'."
            )
        data = read_calibration(cells, bulk, known_fractions, options, rng)
    types, fractions, cell_types = data.cell_types, data.mixtures.fractions, data.fractions.columns
    with track_step("Fitting the random forest"):
        ranking = rank_genes(data.cell_cpm, types, rng)
    ranked = ranking.genes[: count_ranked_genes(SIGNATURE_SIZES)]
    cpm, bulk_cpm = data.cell_cpm[:, ranked].toarray(), data.mixtures.cpm[:, ranked]

    with threadpool_limits(1):  # The products are small, and spare threads slow them.
        with track_step("Reconstituting the bulk"):
            sizes = sorted({min(size, len(ranked)) for size in SIGNATURE_SIZES})
            by_draw = evaluate_reconstitution(cpm, types, bulk_cpm, fractions, sizes=sizes, rng=rng)
        by_draw["sample"] = data.fractions.index[by_draw["sample"]]
        keys = ["sample", "n_genes", "genes"]
        reconstitution = by_draw.drop(columns="draw").groupby(keys, sort=False, as_index=False).median()
        n_genes = select_signature_size(reconstitution)
        cpm, bulk_cpm = np.ascontiguousarray(cpm[:, :n_genes]), bulk_cpm[:, :n_genes]
        with track_step("Fitting cell weights"):
            compositions, means, _ = cell_fits.group_compositions(fractions, bulk_cpm)
            draws = cell_fits.draw_cells(types, compositions, cell_fits.count_required_rounds(types, compositions), rng)
            parts = cell_fits.fit_draws(cpm, means, draws)
            cell_estimate = _pool_fits(data, parts, draws, compositions)
            sensitivity = _compute_sensitivity(data, cpm, bulk_cpm, (draws, cell_estimate), rng)
        with track_step("Fitting cell-type weights"):
            weights, uncertainty, sample_weights, is_collinear = fit_profiles(data.counts, data.mixtures)
            if estimator == "cells":
                # Resampling cannot show the bias from noisy cells, but the distance from the profile fit does.
                systematic = uncertainty.systematic + np.log(cell_estimate / weights) ** 2
                uncertainty, sample_weights = cell_fits.resample_fits(cpm, types, bulk_cpm, fractions, rng)
                weights, uncertainty = cell_estimate, uncertainty._replace(systematic=systematic)

    summary = cell_fits.summarise_cells(parts, draws, compositions @ cell_estimate, len(types))
    by_cell = _build_cell_table(data, summary, weights)
    has_cell_moments = estimator == "cells"
    return CellWeights(
        weights=_build_type_table(data, weights, uncertainty, is_collinear),
        bulk=data.bulk,
        fractions=data.fractions,
        sample_weights=_build_sample_table(data, sample_weights, weights),
        cell_weights=by_cell,
        signature=pd.DataFrame(
            {"importance": ranking.importance[: len(ranked)], "used": np.arange(len(ranked)) < n_genes},
            index=data.genes[ranked],
        ),
        classification=pd.DataFrame({"f1": ranking.f1, "n_held_out": ranking.n_held_out}, index=cell_types),
        reconstitution=reconstitution.assign(chosen=reconstitution["n_genes"] == n_genes),
        reconstitution_draws=by_draw,
        sensitivity=sensitivity,
        profiles=data.profiles,
        mean_cpm=_average_by_type(data, pd.Series(1.0, data.cell_names), power=1),
        cell_means=_average_by_type(data, by_cell["weight"], power=1) if has_cell_moments else None,
        cell_variances=_average_by_type(data, by_cell["sd"], power=2) if has_cell_moments else None,
        overlap=data.overlap,
        dropped=concat_exclusions(data.dropped),
        settings={
            "cell_type": cell_type,
            "estimator": estimator,
            "drop_outliers": drop_outliers,
            "layer": layer,
            "counts_source": cells.counts_source,
            "aggregated": is_aggregated,
            "labels": labels is not None,
            "transcripts": transcripts is not None,
            "gene_lengths": gene_lengths is not None,
            "gene_map": gene_map is not None,
            "label_map": label_map is not None,
            "n_signature_genes": n_genes,
            "n_drawn": cell_fits.N_DRAWN,
            "n_fits": len(parts),
            "seed": seed,
        },
    )


def _build_type_table(
    data: Calibration, weights: np.ndarray, uncertainty: Uncertainty, is_collinear: np.ndarray
) -> pd.DataFrame:
    fractions = data.mixtures.fractions
    lower, upper = compute_intervals(weights, uncertainty, fractions)
    calibration_span = (compute_intervals(weights, uncertainty._replace(systematic=0), fractions)[1] / weights) ** 2
    codes = check_identifiability((calibration_span, upper / lower), fractions, data.n_cells, is_collinear)
    table = pd.DataFrame({"weight": weights, "lower": lower, "upper": upper, "identified": codes == ""})
    table = table.assign(reason=codes.map(REASONS), n_cells=data.n_cells, code=codes, calibration_span=calibration_span)
    return table.set_axis(data.fractions.columns)


def _build_sample_table(data: Calibration, sample_weights: np.ndarray, weights: np.ndarray) -> pd.DataFrame:
    """Scale each sample's weights so that its mean cell weighs what the pooled weights say."""
    fractions = data.mixtures.fractions
    scaled = normalize_weights(sample_weights, fractions) * (fractions @ weights)[:, None]
    is_known = (fractions > 0) & (np.count_nonzero(fractions, axis=1) > 1)[:, None]
    return pd.DataFrame(np.where(is_known, scaled, np.nan), index=data.fractions.index, columns=data.fractions.columns)


def _build_cell_table(data: Calibration, by_cell: cell_fits.CellSummary, weights: np.ndarray) -> pd.DataFrame:
    """Scale each type's cells so that they average to its weight. Where the fits give them nothing, all get that."""
    table = pd.DataFrame(by_cell._asdict(), index=data.cell_names)
    fitted = table["weight"].groupby(data.cell_types).transform("mean").to_numpy()
    type_weights = weights[data.cell_types]
    columns = ["weight", "sd", "lower", "upper"]
    table[columns] *= np.divide(type_weights, fitted, out=np.zeros(len(table)), where=fitted > 0)[:, None]
    table[columns] = table[columns].fillna(0)
    table[["weight", "lower", "upper"]] += np.where(fitted > 0, 0, type_weights)[:, None]
    table.insert(0, "cell_type", data.fractions.columns[data.cell_types])
    return table


def _average_by_type(data: Calibration, factors: pd.Series, *, power: int) -> pd.DataFrame:
    """Average (factor x counts per million) ^ power over each type's cells."""
    membership = np.equal.outer(np.arange(data.fractions.shape[1]), data.cell_types)
    averaging = membership * factors.to_numpy() ** power / membership.sum(axis=1, keepdims=True)
    return pd.DataFrame(averaging @ data.cell_cpm.power(power), index=data.fractions.columns, columns=data.genes)


def _pool_fits(data: Calibration, parts: np.ndarray, draws: cell_fits.Draws, compositions: np.ndarray) -> np.ndarray:
    """Return the paper's weights of the types, from the fits of single cells."""
    pooled = cell_fits.pool_weights(cell_fits.compute_rna_shares(parts, draws, data.cell_types), compositions)
    return normalize_weights(pooled, data.mixtures.fractions.mean(axis=0))


def _compute_sensitivity(
    data: Calibration,
    cpm: np.ndarray,
    bulk: np.ndarray,
    main_fit: tuple[cell_fits.Draws, np.ndarray],
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Tabulate the weights of `main_fit`, and of further fits with fewer and with more cells in a draw."""
    compositions, means, _ = cell_fits.group_compositions(data.mixtures.fractions, bulk)
    tables, round_count = [], -(-_SENSITIVITY_FITS // len(means))
    for n_drawn in _SENSITIVITY_SIZES:
        draws, weights = main_fit
        if n_drawn != cell_fits.N_DRAWN:
            draws = cell_fits.draw_cells(data.cell_types, compositions, round_count, rng, n_drawn)
            weights = _pool_fits(data, cell_fits.fit_draws(cpm, means, draws), draws, compositions)
        n_cells = np.count_nonzero(draws.cells >= 0) / len(draws.cells)
        columns = {"n_drawn": n_drawn, "n_available": round(n_cells), "cell_type": data.fractions.columns}
        tables.append(pd.DataFrame(columns | {"weight": weights}))
    return pd.concat(tables, ignore_index=True)
