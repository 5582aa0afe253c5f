from functools import partialmethod

import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app
from cellchoir.io.single_cell.atlas import Cells

B = "Program1:B:positive"


@pytest.fixture(scope="module")
def data():
    return cc.simulate.simulate_slides(n_slides=10, n_spots=400, n_genes=600)


@pytest.fixture(scope="module")
def result(data):
    return cc.map_spatial(data.signatures, data.slides, proportions="proportions", covariate="condition")


def map_slides(data, slides, **options):
    return cc.map_spatial(data.signatures, slides, **{"proportions": "proportions"} | options)


def test_unscaled_scores_are_permutation_z_scores_where_the_type_is_present(data, compute_permutation_score):
    slide = data.slides[1]
    values = slide.to_df().loc[:, lambda counts: counts.any()]
    values = np.log1p(values.div(values.sum(axis="columns"), axis="index") * 1e4)
    weights = data.signatures.query("cell_type == 'B'").set_index("target")["weight"].reindex(values.columns).fillna(0)
    expected = compute_permutation_score(values.to_numpy(), weights.to_numpy())
    expected[slide.obsm["proportions"]["B"] < 0.1] = np.nan
    actual = map_slides(data, slide, scale_genes=False)
    np.testing.assert_allclose(actual.scores[B], expected, atol=0.1, rtol=0.03)
    assert actual.relative_areas[B].item() == (actual.scores[B] > 2).sum() / np.isfinite(expected).sum()


@pytest.mark.parametrize(("depth", "min_depth"), [(20, 0), (60, 500), (300, 0), (3000, 500)])
def test_a_slide_without_a_program_has_the_nominal_active_area_at_any_depth(depth, min_depth):
    null = cc.simulate.simulate_slides(n_slides=1, n_spots=2500, n_genes=500, depth=depth)
    areas = map_slides(null, null.slides, min_depth=min_depth).relative_areas
    assert 0.008 < areas.mean(axis=None) < 0.035


def test_a_signature_of_marker_genes_is_not_active_where_its_type_is_abundant(data):
    means = data.reference.to_df().groupby(data.reference.obs["cell_type"]).mean()
    markers = pd.DataFrame({"source": "markers", "target": (means.loc["B"] / means.mean()).nlargest(20).index})
    typed, untyped = (
        cc.map_spatial(table, data.slides[::2], proportions="proportions").areas["relative_area"].mean()
        for table in (markers.assign(cell_type="B"), markers)
    )
    assert typed < 0.04
    assert untyped > 0.12


def test_a_planted_area_is_found_in_shallow_bins():
    shallow = cc.simulate.simulate_slides(n_slides=2, n_spots=400, depth=60)
    actual = cc.map_spatial(shallow.signatures, shallow.slides, reference=shallow.reference)
    assert actual.relative_areas.loc["S001"].mean() < 0.02
    assert 0.18 < actual.relative_areas.loc["S002"].mean() < 0.32
    truth = pd.concat([slide.obsm["proportions"] for slide in shallow.slides])[actual.proportions.columns].to_numpy()
    # With the true profiles and prior, the posterior mean has 0.74 of the error of a constant.
    assert np.mean((actual.proportions.to_numpy() - truth) ** 2) < 0.82**2 * truth.var(axis=0).mean()
    assert "pooled with their neighbours" in repr(actual)


def test_planted_regions_are_recovered_and_tested(data, result):
    truth = np.concatenate([slide.obs["in_region"] for slide in data.slides])
    for _, scores in result.scores.items():
        assert roc_auc_score(truth[scores.notna()], scores.dropna()) > 0.93
    areas = result.relative_areas
    assert areas[::2].max(axis=None) < 0.04
    assert areas[1::2].mean().between(0.15, 0.3).all()
    assert (result.tests[["p_adjusted", "p_specificity"]] < 0.05).all(axis=None)
    np.testing.assert_allclose(result.tests["effect"], areas[1::2].mean() - areas[::2].mean())


def test_proportions_can_come_from_a_reference(data, result):
    actual = map_slides(data, data.slides[:2], proportions=None, reference=data.reference)
    assert actual.proportions.corrwith(result.proportions).min() > 0.9
    assert actual.relative_areas.loc["S002"].min() > 0.1 > actual.relative_areas.loc["S001"].max()
    bare = anndata.AnnData(data.reference.X, data.reference.obs[[]], data.reference.var)
    labelled = map_slides(data, data.slides[:2], proportions=None, reference=bare, labels=data.reference.obs[::-1])
    pd.testing.assert_frame_equal(labelled.proportions, actual.proportions, check_like=True)


def test_a_difference_in_depth_is_reported(data, result):
    slides = [slide.copy() for slide in data.slides]
    for slide in slides[::2]:
        slide.X.data = np.random.default_rng(0).binomial(slide.X.data.astype(int), 0.3)
    assert "depth differs too ('condition" in repr(map_slides(data, slides, covariate="condition"))
    assert not result.confounded


def test_a_difference_in_depth_is_not_a_difference_in_area():
    data = cc.simulate.simulate_slides(n_slides=20, n_spots=200, n_genes=300, depth=6000, effect=0.5)
    slides, rng = data.slides[1::2], np.random.default_rng(0)  # All have the same program.
    for index, slide in enumerate(slides):
        slide.obs["run"] = "ab"[index % 2]
        slide.X.data = rng.binomial(slide.X.data, (1, 0.25)[index % 2])
    actual = map_slides(data, slides, covariate="run")
    areas = actual.relative_areas.mean(axis="columns")
    assert areas[::2].mean() > 1.5 * areas[1::2].mean()
    assert actual.tests["p_adjusted"].min() > 0.05
    assert abs(actual.tests["effect"].mean()) < 0.01


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_array, sparse.csr_array.toarray])
def test_one_shuffled_file_in_any_storage_equals_separate_slides(data, form, monkeypatch):
    expected = map_slides(data, data.slides[:3]).scores
    monkeypatch.setattr(Cells, "iterate_blocks", partialmethod(Cells.iterate_blocks, size=100_000))
    joined = anndata.concat(data.slides[:3], index_unique="/")
    rng = np.random.default_rng(0)
    joined = joined[rng.permutation(joined.n_obs), rng.permutation(joined.n_vars)].copy()
    joined.X = form(sparse.csr_array(joined.X))
    actual = map_slides(data, joined).scores.rename(index=lambda spot: spot.split("/")[0], level="spot")
    pd.testing.assert_frame_equal(actual.loc[expected.index], expected, atol=1e-3)


def test_gene_lists_and_labels_may_differ_and_inputs_stay_unchanged(data):
    first, second = data.slides[0].copy(), data.slides[1][:, 50:].copy()
    second.var = pd.DataFrame({"symbol": second.var_names}, [f"ENSG{n:011}" for n in range(second.n_vars)])
    shares = second.obsm["proportions"].drop(columns="B").assign(b1=lambda _: second.obsm["proportions"]["B"] / 2)
    second.obsm["proportions"] = 30 * shares.assign(b2=shares["b1"]).add_prefix("q05cell_abundance_w_sf_")
    first.obsm["proportions"] = first.obsm["proportions"].drop(columns="T")
    first.obs["in_tissue"] = [0] + [1] * 399
    counts = first.X.copy()
    actual = map_slides(data, [first, second], label_map={"b1": "B", "b2": "B"})
    assert actual.scores.loc["S002", B].count() == (data.slides[1].obsm["proportions"]["B"] >= 0.1).sum()
    assert np.isnan(actual.relative_areas.loc["S001", "Program1:T:positive"])
    assert {"T", "0x0"} <= set(actual.dropped.query("view != 'S002'")["name"])
    assert (counts != first.X).nnz == 0


def test_the_columns_of_a_repeated_gene_are_summed(data):
    slide = data.slides[1]
    counts, genes = pd.DataFrame(slide.X.toarray(), columns=slide.var_names), data.signatures["target"]
    moved = counts[genes] // 2
    halves = np.hstack([counts.sub(moved, fill_value=0)[counts.columns], moved])
    var = pd.DataFrame({"symbol": [*counts, *genes]}).rename(index="ENSG{:011}".format)
    split = anndata.AnnData(halves, slide.obs, var, obsm=slide.obsm)
    pd.testing.assert_frame_equal(map_slides(data, split).scores, map_slides(data, slide).scores, atol=1e-5)


def test_sections_of_one_sample_are_not_independent(data):
    sections = {f"{n}{part}": slide for n, slide in enumerate(data.slides[:4]) for part in "ab"}
    table = pd.DataFrame({"group": list("xyxy")}, [f"S00{n}" for n in range(1, 5)])
    actual = map_slides(data, sections, metadata=table, covariate="group")
    assert set(actual.tests["test"]) == {"mixed model"}
    assert list(actual.views["neighbours"].index) == list(table.index)


def test_empty_spots_and_a_lone_spot_give_no_infinite_score(data):
    slide = data.slides[0][:30].copy()
    slide.X = slide.X.toarray() * (np.arange(30) > 0)[:, None]
    actual = map_slides(data, slide, min_proportion=0)
    assert actual.scores.isna().any(axis="columns").tolist() == [True] + [False] * 29
    assert (map_slides(data, data.slides[0][:1].copy(), min_proportion=0).scores.abs() < 0.3).all(axis=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"proportions": None}, "--proportions.*--reference"),
        ({"reference": "atlas.h5ad"}, "Give one"),
        ({"proportions": "shares"}, r"no obsm\['shares'\]. Found: .*'proportions'"),
        ({"proportions": "spatial"}, "no column names"),
        ({"covariate": "in_region"}, "varies within"),
        ({"min_proportion": 10}, "from 0 to 1"),
        ({"radius": 500}, "not pixels"),
        ({"sample": "slide"}, "no column 'slide'"),
    ],
)
def test_input_errors_name_their_cause(data, options, message):
    with pytest.raises(cc.InputError, match=message):
        map_slides(data, data.slides[:4], **options)


def test_unknown_types_few_slides_and_stacked_slides_are_refused(data):
    with pytest.raises(cc.InputError, match="--label-map"):
        cc.map_spatial(
            data.signatures.query("cell_type == 'B'").assign(cell_type="CD19"),
            data.slides[0],
            proportions="proportions",
        )
    with pytest.raises(cc.InputError, match="spots of one are not independent"):
        map_slides(data, data.slides[:2], covariate="condition")
    stacked = anndata.concat(data.slides[:2], index_unique="/")
    del stacked.obs["sample"]
    with pytest.raises(cc.InputError, match="share a position"):
        map_slides(data, stacked)


def test_a_formula_is_tested_and_slides_without_metadata_are_counted(data, tmp_path):
    table = pd.DataFrame({"age": [30, 41, 52, 38, 66, 45, 59, 33, 70]}, [f"S00{n}" for n in range(1, 10)])
    actual = map_slides(data, data.slides, metadata=table, formula="condition * age")
    assert set(actual.tests["covariate"]) == {"condition", "age", "condition:age"}
    assert actual.tests["p_specificity"].notna().all()
    assert "1 sample has no row in the metadata" in repr(actual)
    assert {"coefficients", "screen"} <= set(actual.tables())
    cc.write_report(actual, tmp_path / "report.html")


def test_a_large_slide_is_drawn_as_an_image_of_its_scores(result):
    ax = cc.pl.spatial_map(result, B, "S002", resolution=80, ax=Figure().subplots())
    raster, (left, right, bottom, top) = ax.images[0].get_array(), ax.images[0].get_extent()
    discs = cc.pl.spatial_map(result, B, "S002", ax=Figure().subplots()).collections[0]
    x, y = result.positions.loc["S002"].to_numpy().T
    rows, columns = (y - top) / (bottom - top) * raster.shape[0], (x - left) / (right - left) * raster.shape[1]
    np.testing.assert_allclose(raster[rows.astype(int), columns.astype(int)], discs.get_facecolor(), atol=0.01)


def test_area_and_dependency_plots_show_their_tables(result):
    ax = cc.pl.active_areas(result, [B], by="condition", ax=Figure().subplots())
    np.testing.assert_allclose(
        np.sort([x for line in ax.lines for x in line.get_xdata()]), np.sort(result.relative_areas[B])
    )
    ax = cc.pl.spatial_dependencies(result.views["neighbours"], n_pairs=3, ax=Figure().subplots())
    assert ax.get_yticklabels()[0].get_text() == "B -> T"


def test_overlay_colours_are_scores_over_their_maximum_in_all_slides(result):
    names = list(result.scores)[:2]
    colours = cc.pl.spatial_overlay(result, names, "S004", ax=Figure().subplots()).collections[0].get_facecolor()
    levels = (result.scores[names] / result.scores[names].max()).loc["S004"].clip(lower=0)
    is_scored = levels.notna().any(axis="columns").to_numpy()
    np.testing.assert_allclose(colours[is_scored][:, [0, 2]], levels[is_scored].fillna(0), atol=1e-6)
    assert (colours[~is_scored, 1] > 0.8).all()


def test_command_writes_what_load_restores(data, tmp_path):
    paths = [tmp_path / f"slide{n}.h5ad" for n in range(4)]
    for path, slide, name in zip(paths, data.slides, ["001", "<b>", "$5_$", "a/b"], strict=False):
        copy = slide.copy()
        copy.obs["sample"] = name
        copy.write_h5ad(path, compat="0.14" if name == "001" else "0.13")
    signatures = data.signatures.replace({"cell_type": {"T": "T/NK"}})
    signatures.loc[::2, "weight"] *= -1
    signatures.to_csv(table := tmp_path / "signatures.csv", index=False)
    (labels := tmp_path / "labels.csv").write_text("T,T/NK\n")
    arguments = [
        "map-spatial",
        table,
        *paths,
        "--proportions=proportions",
        "--covariate=condition",
        "--label-map",
        labels,
    ]
    run = CliRunner().invoke(app, [*map(str, arguments), "--out", str(out := tmp_path / "out")], catch_exceptions=False)
    assert run.exit_code == 0, run.output
    expected = cc.map_spatial(signatures, paths, proportions="proportions", covariate="condition", label_map=labels)
    loaded = cc.load(out)
    for name in ("scores", "positions", "proportions", "areas", "tests", "slides"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(expected, name))
    written = anndata.read_h5ad(out / "scores.h5ad")
    assert written.obs_names.is_unique
    assert "Program1:T/NK:negative" in written.var_names
    np.testing.assert_array_equal(written.X, expected.scores)
    assert {"areas.tsv", "view_neighbours.tsv", "report.html"} <= {path.name for path in out.iterdir()}


def test_random_sets_of_expressed_genes_are_not_active_in_real_slides(public_data):
    paths = sorted((public_data / "atlas/st_breast_her2").glob("*.h5ad"))
    expressed = anndata.read_h5ad(paths[0]).to_df().sum().nlargest(4000).index
    sets = pd.DataFrame({"source": np.arange(5000) // 100, "target": np.random.default_rng(0).choice(expressed, 5000)})
    assert cc.map_spatial(sets, paths).areas["relative_area"].mean() < 0.06


def test_myelin_genes_find_the_white_matter(public_data):
    slide = anndata.read_h5ad(public_data / "atlas/visium_dlpfc/section_151510.h5ad")
    sets = pd.DataFrame({"source": "myelin", "target": ["MBP", "PLP1", "MOBP", "CNP", "TF", "MAG", "CLDN11"]})
    assert roc_auc_score(slide.obs["layer"] == "WM", cc.map_spatial(sets, slide).scores["myelin"]) > 0.95
