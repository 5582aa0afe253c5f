"""A single-cell reference and bulk mixtures of its cell types, with planted RNA content."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cellchoir.errors import InputError

_CELL_SIZE_SPREAD = 0.3


@dataclass(frozen=True)
class SimulatedMixtures:
    """A reference, bulk samples and the truth behind them.

    Attributes
    ----------
    reference
        UMI counts, cells x genes; `obs` has `cell_type` and `donor`.
    bulk
        Read counts, samples x genes.
    cell_fractions, rna_fractions
        Each type's share of a sample's cells and of its RNA, samples x cell types.
    content
        The planted RNA per cell of each type.
    profiles
        The share of each type's RNA that each gene has, cell types x genes.
    """

    reference: AnnData
    bulk: pd.DataFrame
    cell_fractions: pd.DataFrame
    rna_fractions: pd.DataFrame
    content: pd.Series
    profiles: pd.DataFrame


def simulate_mixtures(
    *,
    content: Mapping[str, float] | Sequence[float] = (6.0, 1.0, 2.0, 3.0),
    fractions: pd.DataFrame | np.ndarray | Sequence[Sequence[float]] | None = None,
    n_samples: int = 12,
    n_genes: int = 2000,
    n_cells: int | Sequence[int] = 150,
    n_donors: int = 3,
    n_markers: int = 40,
    marker_fold: float = 20.0,
    depth: float = 3000,
    equal_depth: bool = False,
    bulk_depth: float = 5e6,
    cell_spread: float = 0.5,
    donor_spread: float = 0.1,
    platform_spread: float = 0.0,
    content_spread: float = 0.0,
    seed: int | np.random.Generator = 0,
) -> SimulatedMixtures:
    """Draw cells and bulk samples from the same cell-type profiles.

    With one seed, the reference and the platform effects stay the same whatever `fractions` and `n_samples` are.

    Parameters
    ----------
    content
        RNA per cell, by the name of the type. A plain list names the types `type1`, `type2`...
    fractions, n_samples
        The samples' cell fractions, samples x types, or else how many to draw from a Dirichlet distribution.
    n_genes, n_cells, n_donors
        The size of the reference. `n_cells` is one number for every type, or one for each.
    n_markers, marker_fold
        Each type has this many genes that it expresses about this many times more than the others do.
    depth, equal_depth
        The UMI count of a cell of mean content. With `equal_depth` every type is thinned to it, which hides content.
    bulk_depth
        Reads per bulk sample.
    cell_spread, donor_spread
        The coefficient of variation of a gene between the cells of a type, and between donors. Each bulk sample
        comes from a new donor.
    platform_spread
        The standard deviation of each gene's log efficiency in bulk, which all samples share.
    content_spread
        The standard deviation of each type's log content between bulk samples.
    seed
        The source of randomness.

    Examples
    --------
    >>> mixtures = simulate_mixtures(content={"big": 6, "small": 1}, fractions=[[0.2, 0.8]], n_genes=200)
    >>> mixtures.rna_fractions.round(2).to_dict("records")
    [{'big': 0.6, 'small': 0.4}]
    """
    if not isinstance(content, Mapping):
        content = {f"type{number}": amount for number, amount in enumerate(content, 1)}
    amounts = pd.Series(content, dtype=float, name="content").rename_axis("cell_type")
    types, genes = pd.Index(list(content)), pd.Index([f"gene{number}" for number in range(1, n_genes + 1)])
    if n_markers * len(types) > n_genes:
        raise InputError(f"{len(types)} types of {n_markers} markers do not fit in {n_genes} genes. Raise n_genes.")
    profile_rng, cell_rng, bulk_rng = np.random.default_rng(seed).spawn(3)
    profiles = _draw_profiles(profile_rng, len(types), n_genes, n_markers, marker_fold)
    efficiency = profile_rng.lognormal(0, platform_spread, n_genes)

    depths = depth * (np.ones(len(types)) if equal_depth else (amounts / amounts.mean()).to_numpy())
    blocks, labels = [], []
    for name, profile, n, type_depth in zip(types, profiles, np.broadcast_to(n_cells, len(types)), depths, strict=True):
        donors = np.arange(n) % n_donors
        by_donor = profile * _draw_noise(cell_rng, donor_spread, (n_donors, n_genes))
        rates = _normalize_rows(by_donor[donors] * _draw_noise(cell_rng, cell_spread, (n, n_genes)))
        counts = cell_rng.poisson(rates * type_depth * _draw_noise(cell_rng, _CELL_SIZE_SPREAD, (n, 1)))
        blocks.append(sparse.csr_matrix(counts, dtype=np.int32))
        labels += [(name, f"donor{donor + 1}") for donor in donors]
    obs = pd.DataFrame(labels, columns=["cell_type", "donor"], index=[f"cell{n + 1}" for n in range(len(labels))])
    reference = AnnData(sparse.vstack(blocks, format="csr"), obs=obs.astype("category"), var=pd.DataFrame(index=genes))

    if fractions is None:
        fractions = bulk_rng.dirichlet(np.full(len(types), 2.0), n_samples)
    if not isinstance(fractions, pd.DataFrame):
        samples = [f"sample{number + 1}" for number in range(len(fractions))]
        fractions = pd.DataFrame(np.asarray(fractions, dtype=float), index=samples, columns=types)
    known = pd.DataFrame(fractions)[types]
    samples, cells = known.index.copy(), _normalize_rows(known.to_numpy(dtype=float))
    rna = _normalize_rows(cells * amounts.to_numpy() * bulk_rng.lognormal(0, content_spread, cells.shape))
    mixed = np.array([shares @ (profiles * _draw_noise(bulk_rng, donor_spread, profiles.shape)) for shares in rna])
    return SimulatedMixtures(
        reference=reference,
        bulk=pd.DataFrame(
            bulk_rng.poisson(bulk_depth * _normalize_rows(mixed * efficiency)), index=samples, columns=genes
        ),
        cell_fractions=pd.DataFrame(cells, index=samples, columns=types),
        rna_fractions=pd.DataFrame(rna, index=samples, columns=types),
        content=amounts,
        profiles=pd.DataFrame(profiles, index=types, columns=genes),
    )


def _draw_profiles(rng: np.random.Generator, n_types: int, n_genes: int, n_markers: int, fold: float) -> np.ndarray:
    levels = rng.lognormal(0, 1.2, n_genes) * rng.lognormal(0, 0.2, (n_types, n_genes))
    for own, markers in enumerate(rng.permutation(n_genes)[: n_types * n_markers].reshape(n_types, n_markers)):
        # A marker is both raised in its own type and lowered in the others.
        half = np.sqrt(fold) ** rng.uniform(0.6, 1.4, n_markers)
        levels[:, markers] /= half
        levels[own, markers] *= half**2
    return _normalize_rows(levels)


def _draw_noise(rng: np.random.Generator, spread: float, shape: tuple[int, ...]) -> np.ndarray:
    """Draw factors with mean 1 and coefficient of variation `spread`."""
    return rng.gamma(spread**-2, spread**2, shape) if spread else np.ones(shape)


def _normalize_rows(amounts: np.ndarray) -> np.ndarray:
    return np.asarray(amounts / amounts.sum(axis=1, keepdims=True))
