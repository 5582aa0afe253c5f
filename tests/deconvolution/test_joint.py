from dataclasses import replace
from types import SimpleNamespace

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app
from cellchoir.deconvolution.methods.choir.reference_state import estimate_content_slopes
from cellchoir.deconvolution.methods.choir.response import Response

TYPES = ["T/NK", "Mφ", "<b>", "$5_$"]
EVEN = np.full((8, 4), 0.25)


@pytest.fixture(scope="module")
def tissue():
    """One program raises most markers of the first type and lowers those of the second. The last type is unmoved."""
    rng = np.random.default_rng(0)
    profiles = cc.simulate.simulate_mixtures(content=[1] * 4, n_genes=600, n_markers=30, n_cells=3).profiles
    genes, rates = profiles.columns, profiles.to_numpy() * [[3000], [1500], [1000], [2000]]
    is_marker = profiles.to_numpy() > 4 * np.median(profiles, axis=0)
    loadings = 0.6 * np.where(is_marker, [[1], [-1], [0], [0]], rng.choice([-1, 1], rates.shape))
    loadings *= (rng.random(rates.shape) < np.where(is_marker, 0.6, 0.15)) * [[1], [1], [1], [0]]

    def cells(z):
        return rates * np.exp(z[:, None, None] * loadings + rng.normal(0, 0.1, (len(z), *rates.shape)))

    def bulk(z, fractions):
        counts = rng.poisson(1000 * np.vecmat(fractions, cells(np.asarray(z, dtype=float))))
        return pd.DataFrame(counts, [f"{n:03}" for n in range(len(z))], genes)

    z = np.linspace(-1.6, 1.6, 16)
    obs = pd.MultiIndex.from_product([[f"d{n:02}" for n in range(16)], TYPES, range(30)], names=["donor", "type", "n"])
    counts = sparse.csr_array(rng.poisson(np.repeat(cells(z).reshape(-1, len(genes)), 30, axis=0)))
    atlas = anndata.AnnData(counts, obs.to_frame(index=False).rename(index=str), pd.DataFrame(index=genes))
    views = cc.build_views(cc.pseudobulk(atlas, sample="donor", cell_type="type"))
    model = cc.fit_programs(views, n_factors=1)
    line = np.polynomial.Polynomial.fit(model.scores["Factor1"], z, 1)
    return SimpleNamespace(atlas=atlas, views=views, model=model, cells=cells, bulk=bulk, planted=line)


def run_deconvolution(tissue, bulk, *, atlas=None, **options):
    options.setdefault("programs", tissue.model)
    return cc.deconvolve(tissue.atlas if atlas is None else atlas, bulk, cell_type="type", **options)


def compute_rmse(result, truth):
    return np.sqrt(np.mean((result.cell_fractions[TYPES].to_numpy() - truth) ** 2))


def simulate_paired_samples(tissue):
    donors = [f"p{n // 2}" for n in range(16)]
    bulk = tissue.bulk([-1, 1] * 8, np.repeat(np.random.default_rng(1).dirichlet([8] * 4, 8), 2, axis=0))
    return bulk, pd.DataFrame({"arm": ["rest", "<on>"] * 8, "donor": donors, "age": np.arange(16) // 2}, bulk.index)


@pytest.mark.parametrize("donors", [range(16), range(3)], ids=["pooled", "one state"])
def test_recovers_fractions_and_scores_whatever_the_references_state(tissue, donors):
    rng = np.random.default_rng(2)
    z, truth = rng.normal(size=12), rng.dirichlet([4] * 4, 12)
    atlas, bulk = tissue.atlas[tissue.atlas.obs["donor"].isin([f"d{n:02}" for n in donors])], tissue.bulk(z, truth)
    joint = run_deconvolution(tissue, bulk, atlas=atlas)
    assert compute_rmse(joint, truth) < 0.4 * compute_rmse(
        run_deconvolution(tissue, bulk, atlas=atlas, programs=None), truth
    )
    np.testing.assert_allclose(tissue.planted(joint.scores["Factor1"]), z, atol=0.25)
    assert joint.score_sd["Factor1"].between(0.01, 0.3).all()


def test_rna_fractions_count_what_a_program_adds(tissue):
    result = run_deconvolution(tissue, tissue.bulk([-1.5, 1.5], EVEN[:2]))
    np.testing.assert_allclose(result.cell_fractions, 0.25, atol=0.03)
    rna = tissue.cells(np.array([-1.5, 1.5])).sum(axis=2)
    shares = rna / rna.sum(axis=1, keepdims=True)
    assert np.abs(np.diff(shares, axis=0)).max() > 0.05
    np.testing.assert_allclose(np.diff(result.rna_fractions[TYPES], axis=0), np.diff(shares, axis=0), atol=0.025)


def test_markers_that_the_views_lack_are_learnt_from_the_models_samples(tissue):
    rng = np.random.default_rng(6)
    z, names = np.repeat([-1.5, 1.5], 4), tissue.model.scores.index
    bulk, rna = tissue.bulk(z, EVEN), tissue.cells(z).sum(axis=2)

    def run_with_donor_names(new_names):
        atlas = tissue.atlas.copy()
        atlas.obs["donor"] = atlas.obs["donor"].map(dict(zip(names, new_names, strict=True)))
        return run_deconvolution(tissue, bulk, atlas=atlas)

    def compute_rna_error(result):
        return np.abs(result.rna_fractions[TYPES] - rna / rna.sum(axis=1, keepdims=True)).mean(axis=None)

    unmatched, profiles = (
        run_with_donor_names("other " + names),
        cc.pseudobulk(tissue.atlas, sample="donor", cell_type="type"),
    )
    assert "further genes" not in repr(unmatched)
    for result in (
        run_with_donor_names(names),
        cc.deconvolve(profiles, bulk, cell_type="cell_type", programs=tissue.model),
    ):
        assert "further genes" in repr(result)
        assert compute_rna_error(result) < 0.7 * compute_rna_error(unmatched)
    # Another study may happen to use the same names.
    assert compute_rmse(run_with_donor_names(rng.permutation(names)), 0.25) < compute_rmse(unmatched, 0.25) + 0.003


def test_a_later_sample_is_scored_alike_and_by_label(tissue):
    bulk = tissue.bulk([-1, 0, 2], EVEN[:3])
    together = run_deconvolution(tissue, bulk)
    alone = run_deconvolution(tissue, bulk.iloc[[1], ::-1], cohort_effects=together)
    for name in ("cell_fractions", "scores", "score_sd"):
        np.testing.assert_allclose(getattr(alone, name), getattr(together, name).iloc[[1]], atol=1e-5)


def test_views_meet_types_by_label_and_the_rest_is_recorded(tissue):
    views = {f"v{k}": tissue.views[name].to_df() for k, name in enumerate(TYPES)}
    model, bulk = cc.fit_programs(views, n_factors=1), tissue.bulk([-1, 1], EVEN[:2])
    with pytest.raises(cc.InputError, match=r"not the reference's.*label_map"):
        run_deconvolution(tissue, bulk, programs=model)
    with pytest.raises(cc.InputError, match="Several views map to"):
        run_deconvolution(tissue, bulk, programs=model, label_map={"v0": "Mφ", "v1": "Mφ"})
    result = run_deconvolution(tissue, bulk, programs=model, label_map=dict(zip(views, TYPES[:3], strict=False)))
    assert compute_rmse(result, 0.25) < 0.03
    assert result.dropped.query("kind == 'view'")["name"].tolist() == ["v3"]
    assert "no view of '$5_$'" in repr(result)


def test_a_model_without_factors_gives_the_plain_fit(tissue, tmp_path):
    bulk, metadata = simulate_paired_samples(tissue)
    empty = replace(tissue.model, scores=tissue.model.scores[[]])
    result = run_deconvolution(tissue, bulk, programs=empty, metadata=metadata, covariate="arm")
    pd.testing.assert_frame_equal(result.cell_fractions, run_deconvolution(tissue, bulk, programs=None).cell_fractions)
    assert "no factors" in repr(result)
    result.save(tmp_path / "out")
    assert cc.load(tmp_path / "out").scores.shape == (16, 0)


def test_tells_a_change_of_state_from_one_of_composition(tissue):
    bulk, metadata = simulate_paired_samples(tissue)
    result = run_deconvolution(tissue, bulk, metadata=metadata.iloc[::-1], covariate="arm")
    assert set(result.tests["donor"]) == {"donor"}
    assert result.tests.query("kind == 'state'")["p_adjusted"].item() < 1e-6
    widths = result.silhouettes.groupby("embedding")["silhouette"].mean()
    assert widths["state"] > 0.8 > 0.1 > widths["composition"]

    bulk = tissue.bulk(np.repeat(np.linspace(-1, 1, 8), 2), np.array([[0.25] * 4, [0.2, 0.2, 0.4, 0.2]] * 8))
    for programs in (tissue.model, None):
        tests = run_deconvolution(tissue, bulk, programs=programs, metadata=metadata, covariate="arm").tests.set_index(
            "name"
        )
        assert tests.loc["<b>", "high_in"] == "<on>"
        assert tests.loc["<b>", "p_adjusted"] < 1e-4
        assert ("Factor1" in tests.index) == (programs is not None)


def test_groups_of_one_population_differ_at_the_nominal_rate(tissue):
    rng = np.random.default_rng(3)
    bulk = tissue.bulk(rng.normal(size=20), rng.dirichlet([4] * 4, 20))
    metadata = pd.DataFrame(rng.normal(size=(20, 40)), bulk.index).add_prefix("x")
    tests = run_deconvolution(tissue, bulk, metadata=metadata, covariate=list(metadata)).tests
    assert 0.01 < (tests["p_value"] < 0.05).mean() < 0.11


def test_composition_tests_say_when_state_could_explain_them(tissue):
    bulk, metadata = simulate_paired_samples(tissue)
    result = run_deconvolution(tissue, bulk, programs=None, metadata=metadata, covariate="arm")
    spurious = result.tests.query("p_adjusted < 0.05")
    assert len(spurious) > 0
    assert spurious["state_could_explain"].all()
    assert "A change of cell state could explain" in repr(result)

    bulk = tissue.bulk(np.zeros(16), np.array([[0.25] * 4, [0.2, 0.2, 0.4, 0.2]] * 8))
    result = run_deconvolution(tissue, bulk, programs=None, metadata=metadata, covariate="arm")
    assert result.tests.query("p_adjusted < 0.05")["name"].tolist() == ["<b>"]
    assert "could explain" not in repr(result)


def test_takes_trends_and_survival(tissue, tmp_path):
    amounts = np.linspace(0.1, 0.5, 18)
    bulk = tissue.bulk(np.zeros(18), np.column_stack([amounts, *[(1 - amounts) / 3] * 3]))
    days = np.random.default_rng(0).exponential(1e5 * np.exp(-20 * amounts)).round().astype(int) + 1
    metadata = pd.DataFrame({"stage": np.repeat(["I", "II", "III"], 6), "days": days, "died": 1}, bulk.index)
    options = {"ordinal": "stage=I,II,III", "survival": "days,died", "programs": None}
    result = run_deconvolution(tissue, bulk, metadata=metadata, **options)
    assert set(result.tests.query("name == 'T/NK' and p_value < 0.05")["covariate"]) == {"stage", "days"}
    cc.write_report(result, tmp_path / "report.html")


def test_takes_a_formula_and_counts_samples_without_metadata(tissue, tmp_path):
    bulk, metadata = simulate_paired_samples(tissue)
    options = {"metadata": metadata[2:], "formula": "arm * age", "reference_level": "arm=<on>", "programs": None}
    result = run_deconvolution(tissue, bulk, expression=True, **options)
    assert set(result.expression.layers) >= {"Mφ", "<b>"}
    assert "arm" in set(result.tables()["expression_tests"]["covariate"])
    assert set(result.tests["covariate"]) == {"arm", "age", "arm:age"}
    assert set(result.coefficients.query("covariate == 'arm'")["baseline"]) == {"<on>"}
    assert "2 samples have no row in the metadata" in repr(result)
    cc.write_report(result, tmp_path / "report.html")
    result.save(tmp_path / "out")
    assert set(cc.load(tmp_path / "out").expression.layers) == set(result.expression.layers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dwls"}, "cannot fit programs"),
        ({"programs": 3}, "not a ProgramModel"),
        ({"covariate": "arm"}, "Give that table as metadata"),
        ({"metadata": True}, "Set covariate.*'arm'"),
        ({"metadata": True, "covariate": "ram"}, "'ram'"),
    ],
)
def test_mistakes_are_named(tissue, options, message):
    bulk, metadata = simulate_paired_samples(tissue)
    with pytest.raises(cc.InputError, match=message):
        run_deconvolution(tissue, bulk, **options | ({"metadata": metadata} if "metadata" in options else {}))


def test_the_response_is_the_models_and_its_derivative_is_right():
    rng = np.random.default_rng(4)
    profiles, w, z = rng.lognormal(4, 2, (2, 50)), rng.normal(0, 0.7, (2, 1, 50)), np.array([[0.0], [1.3], [-4.0]])
    response = Response(w, 0 * w, 0 * profiles, np.full(profiles.shape, 40.0), np.zeros((2, 1)))
    moved, slopes = response.shift_profiles(profiles, z)
    np.testing.assert_allclose(moved[0], profiles)
    assert (moved > 0).all()
    exact = (profiles + 40) * np.exp(1.3 * w[:, 0]) - 40
    np.testing.assert_allclose(moved[1][exact > 200], exact[exact > 200], rtol=0.05)
    numeric = (response.shift_profiles(profiles, z + 1e-5)[0] - response.shift_profiles(profiles, z - 1e-5)[0]) / 2e-5
    np.testing.assert_allclose(slopes * w[:, 0], numeric, rtol=1e-4, atol=1e-6)


def test_content_slopes_ignore_depth_and_missing_types():
    rng = np.random.default_rng(5)
    z = rng.normal(size=(40, 1))
    sizes = z * [0.3, -0.3, 0] + (z + rng.normal(size=z.shape)) + [1, 2, 3] + rng.normal(0, 0.03, (40, 3))
    sizes[:4, 2] = np.nan
    np.testing.assert_allclose(estimate_content_slopes(sizes, z)[:, 0], [0.3, -0.3, 0], atol=0.03)
    assert not estimate_content_slopes(sizes[:, :1], z).any()


def test_the_command_takes_a_file_per_sample_transcripts_and_labels(tissue, tmp_path):
    bulk, metadata = simulate_paired_samples(tissue)
    atlas = tissue.atlas.copy()
    atlas.obs_names = "cell" + atlas.obs_names
    atlas.obs.pop("type").to_csv(tmp_path / "labels.csv", index_label="barcode")
    atlas.write_h5ad(tmp_path / "atlas.h5ad")
    tissue.model.save(tmp_path / "model")
    metadata.to_csv(tmp_path / "metadata.csv", index_label="sample")
    pd.Series(bulk.columns, "tx_" + bulk.columns, name="gene").to_csv(tmp_path / "tx.csv", index_label="transcript")
    files = [tmp_path / f"{name}.tsv" for name in bulk.index]
    for file, (_, counts) in zip(files, bulk.add_prefix("tx_").iterrows(), strict=True):
        counts.to_csv(file, sep="\t", index_label="id")
    flags = {
        "programs": "model",
        "metadata": "metadata.csv",
        "labels": "labels.csv",
        "transcripts": "tx.csv",
        "out": "o",
    }
    arguments = [
        "deconvolve",
        tmp_path / "atlas.h5ad",
        *files,
        "--cell-type=type",
        "--covariate=arm",
        "--covariate=age",
    ]
    outcome = CliRunner().invoke(app, [*map(str, arguments), *(f"--{k}={tmp_path / v}" for k, v in flags.items())])
    assert outcome.exit_code == 0, outcome.output
    out, expected = tmp_path / "o", run_deconvolution(tissue, bulk, metadata=metadata, covariate=["arm", "age"])
    for name in ("scores", "score_sd", "tests", "silhouettes", "silhouette_tests"):
        pd.testing.assert_frame_equal(getattr(cc.load(out), name), getattr(expected, name))
        assert (out / f"{name}.tsv").exists()
    assert (out / "scores.tsv").read_text().startswith("sample\tFactor1\n000\t")
    report = (out / "report.html").read_text()
    assert "silhouette" in report
    assert "<on>" not in report
