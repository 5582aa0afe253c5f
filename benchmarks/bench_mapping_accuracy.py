"""Programs fitted on public atlases, in public bulk data; and planted truth and chance in slides."""

import numpy as np
import pandas as pd
from anndata import read_h5ad
from sklearn.metrics import roc_auc_score

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA, format_verdict

ATLAS = PUBLIC_DATA / "atlas"
HALLMARKS = ATLAS / "gene_sets/h.all.v7.0.symbols.gmt"


def fit_atlas(name, **options):
    profiles = cc.pseudobulk(ATLAS / name, sample="sample", cell_type="cell_type")
    return cc.fit_programs(cc.build_views(profiles), **options)


def map_condition_factor(atlas, level, bulk):
    """Return the loadings of the factor that follows `condition`, signed to be high in `level`, and its tests."""
    model = fit_atlas(atlas)
    best = cc.associate(model, "condition").sort_values("p_value").iloc[0]
    sign = 1 if best["high_in"] == level else -1
    tests = cc.map_bulk(model, ATLAS / bulk / "bulk.h5ad", covariate="condition").tests.set_index("signature")
    tests = tests.filter(regex=f"^{best['factor']}(:|$)", axis="index")
    return sign * model.loadings[best["factor"]], tests.assign(auroc=0.5 + sign * (tests["auroc"] - 0.5))


def format_values(values):
    return ", ".join(f"{name} {value:.2f}" for name, value in values.items())


def format_tests(tests):
    return ", ".join(f"{name} {test.auroc:.2f} ({test.p_specificity:.2g})" for name, test in tests.iterrows())


def measure_specificity():
    rng = np.random.default_rng(0)
    for name in ("heart_bulk_magnet", "covid_blood_bulk"):
        bulk = read_h5ad(ATLAS / name / "bulk.h5ad")
        targets = np.concatenate([rng.choice(bulk.var_names, 200, replace=False) for _ in range(1000)])
        sets = pd.DataFrame({"source": np.arange(len(targets)) // 200, "target": targets})
        tests = cc.map_bulk(sets.assign(weight=rng.normal(size=len(sets))), bulk, covariate="condition").tests
        significant, specific = (tests[["p_adjusted", "p_specificity"]] < 0.05).mean()
        print(f"1,000 random signatures in {name}: {significant:.0%} pass the FDR, {specific:.1%} p_specificity")
    model = fit_atlas("velmeshev2019_asd_glia/cells.h5ad", n_factors=4)
    tests = cc.map_bulk(model, ATLAS / "heart_bulk_magnet/bulk.h5ad", covariate="condition").tests
    significant, specific = (tests[["p_adjusted", "p_specificity"]] < 0.05).sum()
    print(f"Brain signatures in hearts: {significant} of {len(tests)} pass the FDR, {specific} p_specificity")


def measure_bulk_accuracy():
    _, tests = map_condition_factor("kang2018_ifnb/cells_16samples.h5ad", "stim", "covid_blood_bulk")
    verdict = format_verdict(tests["auroc"].iloc[0] >= 0.8)
    print(f"Interferon program in COVID-19 blood, AUROC (p_specificity) (target 0.8: {verdict}):", format_tests(tests))
    loadings, tests = map_condition_factor("kuppe2022_mi_toy/pseudobulk.h5ad", "ischemic", "heart_bulk_magnet")
    print("Ischemic program in failing hearts:", format_tests(tests))
    consensus = pd.read_csv(ATLAS / "reheat_signature/consensus_signature.tsv.gz", sep="\t", index_col="gene")
    weights = loadings[loadings.abs() >= 0.1].unstack("view")
    weights = weights.assign(whole=weights.sum(axis="columns"))
    print(
        "  Spearman's r of its weights with ReHeaT's mean_t:",
        format_values(weights.corrwith(consensus["mean_t"], method="spearman")),
    )
    top = consensus.nsmallest(500, "rank")["mean_t"]
    agree = (weights["whole"] * top).dropna() > 0
    print(f"  Same sign in {agree.sum()} of the {len(agree)} genes among ReHeaT's top 500")
    sets = pd.DataFrame({"source": "ReHeaT", "target": top.index, "weight": top.to_numpy()})
    tests = cc.map_bulk(sets, ATLAS / "heart_bulk_magnet/bulk.h5ad", covariate="condition").tests
    print(f"  Those 500 genes in the same hearts: {format_tests(tests.set_index('signature'))}")


def measure_null_rate():
    """Cut MAGNet into studies of 20 hearts, and test the hallmarks against labels that mean nothing."""
    hearts, rng = read_h5ad(ATLAS / "heart_bulk_magnet/bulk.h5ad")[:120], np.random.default_rng(0)
    studies = {f"part{n}": hearts[n::6].copy() for n in range(6)}
    labels = pd.DataFrame(rng.choice(["a", "b"], (len(hearts), 40)), hearts.obs_names).add_prefix("label")
    tests = cc.map_bulk(HALLMARKS, studies, metadata=labels, covariate=list(labels)).tests
    rates = (tests["p_value"] < 0.05).groupby(tests["study"] == "combined").mean()
    print(f"Random labels, p < 0.05: {rates[False]:.1%} within studies, {rates[True]:.1%} combined")


def measure_real_slides():
    paths = sorted(ATLAS.glob("st_breast_her2/*.h5ad"))
    expressed = read_h5ad(paths[0]).to_df().sum().nlargest(4000).index
    sets = pd.DataFrame({"source": np.arange(5000) // 100, "target": np.random.default_rng(0).choice(expressed, 5000)})
    for scale_genes in (True, False):
        area = cc.map_spatial(sets, paths, scale_genes=scale_genes).areas["relative_area"].mean()
        print(f"Random sets of expressed genes in breast sections, scale_genes={scale_genes}: {area:.1%} active")
    deep = read_h5ad(paths[1])
    shallow = deep.copy()
    shallow.X.data = np.random.default_rng(0).binomial(deep.X.data, 0.1)
    areas = cc.map_spatial(HALLMARKS, {"deep": deep, "shallow": shallow}).relative_areas.mean(axis="columns")
    print(f"Hallmarks in one section: {areas['deep']:.1%} active, and {areas['shallow']:.1%} with a tenth of the reads")
    slide = read_h5ad(ATLAS / "visium_dlpfc/section_151510.h5ad")
    sets = pd.DataFrame({"source": "myelin", "target": ["MBP", "PLP1", "MOBP", "CNP", "TF", "MAG", "CLDN11"]})
    auroc = roc_auc_score(slide.obs["layer"] == "WM", cc.map_spatial(sets, slide).scores["myelin"])
    print(f"Myelin genes against the annotated white matter, AUROC: {auroc:.2f}")


def measure_planted_slides():
    data = cc.simulate.simulate_slides()
    result = cc.map_spatial(data.signatures, data.slides, proportions="proportions")
    truth = np.concatenate([slide.obs["in_region"] for slide in data.slides])
    worst = min(roc_auc_score(truth[scores.notna()], scores.dropna()) for _, scores in result.scores.items())
    diseased, healthy = (result.relative_areas[start::2].mean(axis=None) for start in (1, 0))
    print(f"Planted regions: lowest AUROC {worst:.3f}; area {diseased:.1%} (25% planted), {healthy:.1%} (none planted)")
    for slide in data.slides:
        slide.obsm["spatial"] = np.random.default_rng(0).permutation(slide.obsm["spatial"])
    shuffled = cc.spatial_views(data.slides)
    for name, view in result.views.items():
        pair = view[1::2].mean().idxmax()
        found, left = (each[pair][1::2].mean() for each in (view, shuffled[name]))
        print(f"Strongest in {name}: {pair}, {found:.2f}; with shuffled positions {left:.2f}")


def measure_shallow_slides():
    for depth in (60, 300, 3000):
        null = cc.simulate.simulate_slides(n_slides=1, n_spots=4900, depth=depth)
        planted = cc.simulate.simulate_slides(n_slides=2, depth=depth)
        null_area, planted_area = (
            cc.map_spatial(data.signatures, data.slides, reference=data.reference).relative_areas.iloc[-1].mean()
            for data in (null, planted)
        )
        print(f"{depth} UMIs: {null_area:.1%} active with no program, and {planted_area:.1%} where 25% is planted")


def run():
    measure_shallow_slides()
    measure_planted_slides()
    if ATLAS.is_dir():
        measure_bulk_accuracy()
        measure_specificity()
        measure_null_rate()
        measure_real_slides()
