"""Single-cell atlases with planted programs, markers, ambient RNA and missing cell types."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

_CELL_TYPES = ("B", "T/NK", "Mφ", "Fibroblast", "Endothelial", "Epithelial")
_MARKER_SHARE, _MARKER_FOLD = 0.03, 30
_PROGRAM_SHARE, _STATE_SHARE, _STATE_FOLD = 0.1, 0.02, 8
_PROFILE_NOISE, _DEPTH_SPREAD = 0.15, 0.3


@dataclass(frozen=True)
class SimulatedAtlas:
    """An atlas and the truth behind it.

    Attributes
    ----------
    atlas
        Cells x genes, raw counts. `obs` has `sample`, `cell_type`, `state`, `donor`, `condition`, `age` and `batch`.
    scores
        Samples x programs. The first program goes with `condition`, and the second with `age`.
    loadings
        (view, feature) x programs, in natural-log expression per unit of score.
    markers, state_genes
        `cell_type` and `gene`: the markers of each type, and the genes raised in its activated state.
    """

    atlas: AnnData
    scores: pd.DataFrame
    loadings: pd.DataFrame
    markers: pd.DataFrame
    state_genes: pd.DataFrame


def simulate_atlas(
    *,
    n_samples: int = 24,
    n_cell_types: int = 4,
    n_genes: int = 1000,
    n_programs: int = 3,
    n_cells: int | tuple[int, int] = 60,
    depth: float = 2000,
    effect: float = 0.4,
    ambient: float = 0.05,
    missing: float = 0.1,
    samples_per_donor: int = 1,
    batch_effect: float = 0.0,
    states: bool = False,
    seed: int | np.random.Generator = 0,
) -> SimulatedAtlas:
    """Draw Poisson cells whose expression follows planted multicellular programs.

    Parameters
    ----------
    n_samples, n_cell_types, n_genes, n_programs
        The sizes. Each program moves a tenth of the genes in most cell types; the first acts in all.
    n_cells, depth
        The typical number of cells of a type in a sample, and of counts in a cell. With a pair
        (lowest, highest), each profile's number of cells is log-uniform in that range.
    effect
        The typical size of a program gene's loading.
    ambient
        The typical share of a cell's counts that comes from the sample's pooled RNA. It varies between samples.
    missing
        The chance that a sample lacks a cell type. Each keeps at least one.
    samples_per_donor
        A donor's samples share their condition, their age, and half the variance of their scores.
    batch_effect
        The standard deviation of each gene's log shift between two batches, which are balanced across conditions.
    states
        Whether cells can be in an activated state, which is more common in disease.
    seed
        The source of randomness.

    Examples
    --------
    >>> simulate_atlas(n_samples=6, n_genes=100, n_cells=10).scores.shape
    (6, 3)
    """
    rng = np.random.default_rng(seed)
    genes = pd.Index([f"G{g + 1:05}" for g in range(n_genes)])
    cell_types = [*_CELL_TYPES, *(f"Type{k + 1}" for k in range(len(_CELL_TYPES), n_cell_types))][:n_cell_types]
    samples, scores = _draw_samples(rng, n_samples, n_programs, samples_per_donor)

    n_markers = max(1, min(round(_MARKER_SHARE * n_genes), n_genes // (2 * n_cell_types)))
    owner = np.full(n_genes, -1)
    owner[rng.permutation(n_genes)[: n_markers * n_cell_types]] = np.repeat(np.arange(n_cell_types), n_markers)
    is_marker = owner == np.arange(n_cell_types)[:, None]
    baseline = rng.normal(0, 1.1, n_genes) + rng.normal(0, 0.15, is_marker.shape)
    baseline += np.log(_MARKER_FOLD) * (is_marker - 0.6 * (owner >= 0))
    in_state = (owner < 0) & (rng.random(is_marker.shape) < _STATE_SHARE * states)
    loadings = _draw_loadings(rng, n_programs, effect, free=(owner < 0) & ~in_state)
    batch_shift = rng.normal(0, batch_effect, n_genes)

    blocks, labels = [], []
    for (name, sample), z in zip(samples.iterrows(), scores.to_numpy(), strict=True):
        noise = rng.normal(0, _PROFILE_NOISE, baseline.shape)
        resting = np.exp(baseline + loadings @ z + noise + batch_shift * (sample["batch"] == "B"))
        rates = np.stack([resting, resting * np.where(in_state, _STATE_FOLD, 1)], axis=1)
        rates /= rates.sum(axis=-1, keepdims=True)
        present = rng.random(n_cell_types) >= missing
        present[rng.integers(n_cell_types)] |= not present.any()
        sizes = _draw_cell_counts(rng, n_cells, n_cell_types) * present
        kinds = np.repeat(np.arange(n_cell_types), sizes)
        activated = rng.random(len(kinds)) < states * (0.7 if sample["condition"] == "disease" else 0.25)
        share = min(ambient * rng.lognormal(0, 0.5), 0.5)
        rates = (1 - share) * rates + share * (sizes @ rates[:, 0] / sizes.sum())
        totals = depth * rng.lognormal(0, _DEPTH_SPREAD, (len(kinds), 1))
        blocks.append(sparse.csr_array(rng.poisson(totals * rates[kinds, activated * 1]).astype(np.int32)))
        state = np.where(activated, "activated", "resting")
        labels.append(pd.DataFrame({"sample": name, "cell_type": np.array(cell_types)[kinds], "state": state}))

    obs = pd.concat(labels, ignore_index=True).join(samples, on="sample").rename(index="cell{}".format)
    obs = obs.astype(dict.fromkeys(obs.columns.drop("age"), "category"))
    features = pd.MultiIndex.from_product([cell_types, genes], names=["view", "feature"])
    pairs = features.to_frame(index=False, name=["cell_type", "gene"])
    return SimulatedAtlas(
        atlas=AnnData(sparse.vstack(blocks, format="csr"), obs, pd.DataFrame(index=genes)),
        scores=scores,
        loadings=pd.DataFrame(loadings.reshape(len(features), n_programs), features, scores.columns),
        markers=pairs[is_marker.ravel()].reset_index(drop=True),
        state_genes=pairs[in_state.ravel()].reset_index(drop=True),
    )


def _draw_cell_counts(rng: np.random.Generator, n_cells: int | tuple[int, int], type_count: int) -> np.ndarray:
    if isinstance(n_cells, tuple):
        return np.asarray(np.rint(np.exp(rng.uniform(*np.log(n_cells), size=type_count))), dtype=int)
    return np.maximum(rng.poisson(n_cells * rng.lognormal(0, 0.25, type_count)), 1)


def _draw_samples(
    rng: np.random.Generator, n_samples: int, n_programs: int, samples_per_donor: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    donor = np.arange(n_samples) // samples_per_donor
    is_diseased, age = donor % 2 == 1, rng.integers(25, 80, donor[-1] + 1)[donor]
    shared = rng.normal(size=(donor[-1] + 1, n_programs))[donor]
    z = (shared + rng.normal(size=shared.shape)) / np.sqrt(2)
    for program, driver in zip(z.T, (2.0 * is_diseased - 1, (age - 52) / 16), strict=False):
        program[:] = 0.92 * driver + 0.4 * program
    names = pd.Index([f"S{n + 1:03}" for n in range(n_samples)], name="sample")
    columns = {
        "donor": [f"D{number + 1:03}" for number in donor],
        "condition": np.where(is_diseased, "disease", "healthy"),
        "age": age,
        "batch": np.where(donor // 2 % 2, "B", "A"),
    }
    return pd.DataFrame(columns, names), pd.DataFrame(z, names, [f"Program{k + 1}" for k in range(n_programs)])


def _draw_loadings(rng: np.random.Generator, n_programs: int, effect: float, *, free: np.ndarray) -> np.ndarray:
    """Draw (n_types, n_genes, n_programs). A third of a program's genes are the same in every type where it acts."""
    n_types, n_genes = free.shape
    shape = (n_types, n_genes, n_programs)
    is_active = rng.random((n_types, 1, n_programs)) < 0.7
    is_active[rng.integers(n_types, size=n_programs), 0, np.arange(n_programs)] = True
    is_active[..., :1] = True
    is_shared = rng.random(shape[1:]) < _PROGRAM_SHARE / 3
    is_affected = is_shared | (rng.random(shape) < _PROGRAM_SHARE * 2 / 3)
    sign = np.where(is_shared, rng.choice([-1, 1], shape[1:]), rng.choice([-1, 1], shape))
    return np.asarray(effect * rng.uniform(0.5, 1.5, shape) * sign * (is_affected & is_active & free[..., None]))
