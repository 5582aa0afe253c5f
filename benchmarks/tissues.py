"""Mixtures with known truth, made from the real cells of several tissues and protocols."""

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA

N_MIXTURES = 16
MOUSE_TYPES = {"cardiac muscle cell": "CM", "endothelial cell": "Endo", "fibroblast": "Fib"}


def read_atlas(path):
    """Read an atlas. A gene that a study filtered out of a type counts as zero there."""
    atlas = anndata.read_h5ad(PUBLIC_DATA / f"{path}.h5ad")
    atlas.varm.pop("measured", None)
    atlas.obs["sample"] = atlas.obs.get("sample", atlas.obs["donor"])
    return atlas


def relabel_cells(atlas, labels):
    atlas = atlas[labels.isin(labels.value_counts().loc[lambda n: n >= 8].index)].copy()
    atlas.obs["cell_type"] = labels.astype("str")
    return atlas


def split_donors(atlas):
    is_first = atlas.obs["donor"].isin(atlas.obs["donor"].unique()[::2])
    return atlas[is_first].copy(), atlas[~is_first].copy()


def mix_profiles(atlas, types, rng):
    """Mix each sample's own profiles, filled up from the pool. A tenth of the fractions are zero and many are rare."""
    profiles = cc.pseudobulk(atlas, sample="sample", cell_type="cell_type")
    keys, n_cells = profiles.obs[["sample", "cell_type"]].astype("str"), profiles.obs["n_cells"]
    pooled = profiles.to_df().groupby(keys["cell_type"]).sum().div(n_cells.groupby(keys["cell_type"]).sum(), axis=0)
    own = profiles.to_df().div(n_cells, axis=0).set_axis(pd.MultiIndex.from_frame(keys))[n_cells.to_numpy() >= 10]
    # A tissue has a typical composition, about which its samples vary.
    amounts = rng.lognormal(0, 1, len(types)) * rng.gamma(2, size=(N_MIXTURES, len(types)))
    amounts *= (rng.random(amounts.shape) > 0.1) | (amounts == amounts.max(axis=1, keepdims=True))
    truth = pd.DataFrame(amounts / amounts.sum(axis=1, keepdims=True), columns=types).rename(index=str)
    samples = np.resize(keys["sample"].unique(), N_MIXTURES)
    rows = [
        f @ own.reindex([(name, k) for k in types]).droplevel(0).fillna(pooled)
        for name, (_, f) in zip(samples, truth.iterrows(), strict=True)
    ]
    return pd.DataFrame(rows), truth


def draw_reads(expression, rng, *, platform):
    """Draw reads. Another platform has heavy-tailed effects on genes, a bias for long ones, and a flatter response."""
    n_genes, level = expression.shape[1], np.log(expression.mean() / expression.mean(axis=None) + 0.1).to_numpy()
    effects = 0.5 * rng.standard_t(6, n_genes) + rng.normal(0, 0.7, n_genes) + rng.uniform(-0.25, 0.05) * level
    rates = expression * np.exp(platform * (effects + rng.normal(0, 0.15, expression.shape)))
    return pd.DataFrame(rng.poisson(1e7 * rates.div(rates.sum(axis=1), axis=0)), *expression.axes)


def convert_to_reads(atlas, rng):
    """Lose half the molecules, amplify the rest unevenly and by length, and sequence every cell about equally deep."""
    x = sparse.csr_array(atlas.X, dtype=float, copy=True)
    x.data = rng.gamma(rng.binomial(x.data.astype(int), 0.5)) * rng.lognormal(0, 0.7, x.shape[1])[x.indices]
    x = sparse.csr_array(x * (rng.lognormal(13, 0.5, len(atlas)) / x.sum(axis=1))[:, None])
    x.data = rng.poisson(x.data).astype(float)
    x.eliminate_zeros()
    return anndata.AnnData(x, atlas.obs, atlas.var)


def generate_cases(seed=0):
    """Yield a family, a tissue, a reference, bulk mixtures of cells that it lacks, and their cell fractions."""
    rng = np.random.default_rng(seed)
    kang, infarct = read_atlas("atlas/kang2018_ifnb/cells_16samples"), read_atlas("atlas/kuppe2022_mi_toy/pseudobulk")
    kang = relabel_cells(kang, kang.obs["cell_type"].astype("str").where(~kang.obs["cell_type"].isin(["Eryth", "Mk"])))
    first, second = (read_atlas(f"atlas/covid_pbmc_two_cohorts/cohort{n}_pseudobulk") for n in (1, 2))
    islets, retina, heart = (
        read_atlas(f"deconv/{n}/reference") for n in ("pancreas_baron_sim", "retina_guo", "heart_vscrnaseq")
    )
    many = relabel_cells(second, second.obs["cell_type"])
    tissues = {"PBMC": kang, "infarct": infarct, "many types": many, "islets": islets, "retina": retina}

    def build_case(reference, other, platform):
        types = sorted(set(reference.obs["cell_type"]) & set(other.obs["cell_type"]))
        expression, truth = mix_profiles(other, types, rng)
        return (
            reference[reference.obs["cell_type"].isin(types)].copy(),
            draw_reads(expression, rng, platform=platform),
            truth,
        )

    for name, atlas in tissues.items():
        reference, other = split_donors(atlas)
        yield "one platform", name, *build_case(reference, other, 0)
        yield "two platforms", name, *build_case(reference, other, 1)
        if "n_cells" not in atlas.obs:
            yield "read counts", name, *build_case(convert_to_reads(reference, rng), other, 1)
    heart.X = sparse.csr_array(sparse.csr_array(heart.X) * (1e6 / np.ravel(heart.X.sum(axis=1)))[:, None]).rint()
    yield "read counts", "mouse heart", *build_case(*split_donors(heart), 1)

    label_lineages = lambda atlas: relabel_cells(atlas, atlas.obs["lineage"].astype("str").replace("other", None))  # noqa: E731
    first, second = label_lineages(first), label_lineages(second)
    kang = relabel_cells(kang, kang.obs["cell_type"].replace({"CD14 Mono": "monocytes", "CD16 Mono": "monocytes"}))
    heart = relabel_cells(heart, heart.obs["cell_type"].astype("str").replace(MOUSE_TYPES))
    heart.var_names = heart.var_names.str.upper()
    for name, reference, other in (
        ("10x for Rhapsody", first, second),
        ("Rhapsody for 10x", second, first),
        ("cultured for fresh", kang, second),
        ("fresh for cultured", first, kang),
        ("mouse reads for human nuclei", heart, infarct),
    ):
        yield "two studies", name, *build_case(reference, other, 0)
