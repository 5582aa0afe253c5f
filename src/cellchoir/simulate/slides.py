"""Tissue slides with a planted active region and planted dependencies between cell types."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.spatial import KDTree

_CELL_TYPES = ("B", "T", "Mφ", "Fibroblast", "Endothelial", "Epithelial")
_PITCH = 100.0
_MARKER_SHARE, _MARKER_FOLD, _PROGRAM_SHARE = 0.04, 30, 0.04
_REGION_SHARE, _RADIUS = 0.25, 5
_REFERENCE_CELLS, _DEPTH_SPREAD = 100, 0.3


@dataclass(frozen=True)
class SimulatedSlides:
    """Slides and the truth behind them.

    Attributes
    ----------
    slides
        Spots x genes, raw counts, with the same spot names in each. `obs` has `sample`, `condition` and `in_region`;
        `obsm` has `spatial` and the true `proportions`.
    signatures
        `source`, `cell_type`, `target` and `weight`: the genes that each type raises within the region.
    reference
        Single cells of the same types, at rest.
    """

    slides: list[AnnData]
    signatures: pd.DataFrame
    reference: AnnData


def simulate_slides(
    *,
    n_slides: int = 6,
    n_spots: int = 900,
    n_genes: int = 1000,
    depth: float = 3000,
    effect: float = 2.0,
    dependency: float = 0.6,
    seed: int | np.random.Generator = 0,
) -> SimulatedSlides:
    """Draw Poisson spots of six cell types on a hexagonal grid. Every second slide is diseased.

    A diseased slide has a round region in which each type raises its genes of `Program1`. There, too, Mφ and
    Fibroblast share spots, T is found next to B, and Epithelial in the wider neighbourhood of Endothelial. In a
    healthy slide all spots are independent.

    Parameters
    ----------
    n_slides, n_spots, n_genes, depth
        The sizes, and the typical index of counts in a spot. Samples are named as by `simulate_atlas`.
    effect
        The typical rise of a program gene within the region, in natural logs.
    dependency
        The correlation, 0..1, of a type's log abundance with what it depends on.
    seed
        The source of randomness.

    Examples
    --------
    >>> simulate_slides(n_slides=1, n_spots=50, n_genes=100).slides[0].shape
    (50, 100)
    """
    rng = np.random.default_rng(seed)
    genes, n_types = pd.Index([f"G{g + 1:05}" for g in range(n_genes)]), len(_CELL_TYPES)
    n_markers, program_size = (max(3, round(share * n_genes)) for share in (_MARKER_SHARE, _PROGRAM_SHARE))
    markers, program_genes = np.split(
        rng.choice(n_genes, (n_types, n_markers + program_size), replace=False), [n_markers], axis=1
    )
    baseline, log_fold_changes = np.tile(rng.lognormal(0, 0.8, n_genes), (n_types, 1)), np.zeros((n_types, n_genes))
    baseline[:, markers.ravel()] /= np.sqrt(_MARKER_FOLD)
    baseline[np.arange(n_types)[:, None], markers] *= _MARKER_FOLD
    # Program genes start a little below the typical gene, so that a spot at rest is not active by chance.
    baseline[:, program_genes.ravel()] = rng.lognormal(-0.2, 0.3, program_genes.size)
    weights = rng.uniform(0.7, 1.3, program_genes.shape)
    np.put_along_axis(log_fold_changes, program_genes, effect * weights, axis=1)
    baseline /= baseline.sum(axis=1, keepdims=True)
    profiles = np.vstack([baseline, baseline * np.exp(log_fold_changes)])

    row, column = np.divmod(np.arange(n_spots), int(np.ceil(np.sqrt(n_spots))))
    positions = _PITCH * np.column_stack([column + row % 2 / 2, row * np.sqrt(3) / 2])
    spots, slides = pd.Index([f"{r}x{c}" for r, c in zip(row, column, strict=True)]), []
    for index in range(n_slides):
        is_diseased = index % 2 == 1
        proportions = _draw_proportions(rng, positions, dependency * is_diseased)
        distances = np.linalg.norm(positions - np.ptp(positions, axis=0) * rng.uniform(0.3, 0.7, 2), axis=1)
        in_region = is_diseased & (distances < np.quantile(distances, _REGION_SHARE))
        counts = _draw_counts(
            rng, np.hstack([proportions * ~in_region[:, None], proportions * in_region[:, None]]), profiles, depth
        )
        labels = {"sample": f"S{index + 1:03}", "condition": "disease" if is_diseased else "healthy"}
        obsm = {"spatial": positions.copy(), "proportions": pd.DataFrame(proportions, spots, _CELL_TYPES)}
        obs = pd.DataFrame(labels | {"in_region": in_region}, spots)
        slides.append(AnnData(counts, obs, pd.DataFrame(index=genes), obsm=obsm))

    type_indices = np.repeat(np.arange(n_types), _REFERENCE_CELLS)
    cells = pd.DataFrame({"cell_type": np.array(_CELL_TYPES)[type_indices]}).rename(index="cell{}".format)
    sets = {
        "cell_type": np.repeat(_CELL_TYPES, program_size),
        "target": genes[program_genes.ravel()],
        "weight": weights.ravel(),
    }
    return SimulatedSlides(
        slides=slides,
        signatures=pd.DataFrame({"source": "Program1"} | sets),
        reference=AnnData(
            _draw_counts(rng, np.eye(n_types)[type_indices], baseline, depth), cells, pd.DataFrame(index=genes)
        ),
    )


def _draw_proportions(rng: np.random.Generator, positions: np.ndarray, dependency: float) -> np.ndarray:
    logs, tree = rng.normal(size=(len(_CELL_TYPES), len(positions))), KDTree(positions)
    distances = tree.sparse_distance_matrix(tree, (_RADIUS + 0.01) * _PITCH, output_type="ndarray")

    def sum_neighbours(values: np.ndarray, low: float, high: float) -> np.ndarray:
        pairs = distances[(distances["v"] > low * _PITCH) & (distances["v"] < high * _PITCH)]
        sizes = np.bincount(pairs["i"], minlength=len(values))
        return np.asarray(np.bincount(pairs["i"], values[pairs["j"]], len(values)) / np.sqrt(np.maximum(sizes, 1)))

    for target, driver in (
        (1, sum_neighbours(logs[0], 0.5, 1.5)),
        (3, logs[2]),
        (5, sum_neighbours(logs[4], 1.5, np.inf)),
    ):
        logs[target] = dependency * driver + np.sqrt(1 - dependency**2) * logs[target]
    amounts = np.exp(0.7 * logs.T)
    return np.asarray(amounts / amounts.sum(axis=1, keepdims=True))


def _draw_counts(
    rng: np.random.Generator, proportions: np.ndarray, profiles: np.ndarray, depth: float
) -> sparse.csr_array:
    blocks = []
    for block in np.array_split(proportions, 1 + len(proportions) * profiles.shape[1] // 2_000_000):
        rates = block @ profiles
        rates *= depth * rng.lognormal(0, _DEPTH_SPREAD, (len(block), 1)) / rates.sum(axis=1, keepdims=True)
        blocks.append(sparse.csr_array(rng.poisson(rates).astype(np.int32)))
    return sparse.vstack(blocks, format="csr")
