import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import cellchoir as cc

PLANTED = {"same_spot": "Fibroblast & Mφ", "neighbours": "B -> T", "neighbourhood": "Endothelial -> Epithelial"}


@pytest.fixture(scope="module")
def slides():
    return cc.simulate.simulate_slides(n_slides=12, n_genes=50, depth=10).slides


def replace_positions(slide, positions):
    copy = slide.copy()
    copy.obsm["spatial"] = positions
    return copy


def test_values_are_partial_correlations_with_the_surroundings(slides):
    shares, distances = slides[1].obsm["proportions"], cdist(*[slides[1].obsm["spatial"]] * 2)
    rings = (distances > 0) & (distances < 101), (distances > 101) & (distances < 501)
    columns = [shares["T"], shares["B"], *(ring @ shares["B"] / ring.sum(axis=1) for ring in rings)]
    for n, (view, pair) in enumerate(
        zip(cc.spatial_views(slides[1]).values(), ["B & T", "B -> T", "B -> T"], strict=True)
    ):
        precision = np.linalg.inv(np.cov(columns[: n + 2]))
        assert view[pair].item() == pytest.approx(-precision[0, -1] / np.sqrt(precision[0, 0] * precision[-1, -1]))


def test_each_planted_dependency_leads_its_own_range(slides):
    for name, view in cc.spatial_views(slides).items():
        assert (view[1::2].idxmax(axis="columns") == PLANTED[name]).all()
        assert view[::2].max(axis=None) < 0.15


def test_shuffled_positions_show_no_dependency(slides):
    rng = np.random.default_rng(0)
    views = cc.spatial_views([replace_positions(slide, rng.permutation(slide.obsm["spatial"])) for slide in slides])
    for name in ("neighbours", "neighbourhood"):
        assert 0.02 < (views[name].abs() > 1.96 / np.sqrt(900)).mean(axis=None) < 0.09
        assert abs(views[name][PLANTED[name]][1::2].mean()) < 0.04


def test_units_rotation_and_order_do_not_matter(slides):
    rotated = replace_positions(slides[1], slides[1].obsm["spatial"] @ [[0.006, 0.008], [-0.008, 0.006]] + 7)[
        ::-1
    ].copy()
    rotated.obsm["proportions"] = rotated.obsm["proportions"].iloc[:, ::-1]
    for actual, expected in zip(cc.spatial_views(rotated).values(), cc.spatial_views(slides[1]).values(), strict=True):
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("axes", [[0, 1], [1, 0]])
def test_visium_array_coordinates_have_six_neighbours(slides, axes):
    array_coordinates = (slides[1].obsm["spatial"] / [50, 50 * np.sqrt(3)]).round()
    actual = cc.spatial_views(replace_positions(slides[1], array_coordinates[:, axes]))
    for name, expected in cc.spatial_views(slides[1]).items():
        pd.testing.assert_frame_equal(actual[name], expected)


def test_absent_types_and_tiny_slides_are_missing(slides):
    incomplete = slides[1].copy()
    incomplete.obsm["proportions"]["B"] = 0.0
    view = cc.spatial_views([slides[0], incomplete, slides[2][:5].copy()])["neighbours"]
    assert view.count(axis="columns").tolist() == [30, 20, 0]
    with pytest.raises(cc.InputError, match="No slide has 20 spots"):
        cc.spatial_views(slides[2][:5].copy())


def test_views_join_the_fit_from_files(slides, tmp_path):
    tables = {name: tmp_path / f"{name}.tsv" for name in PLANTED}
    for name, view in cc.spatial_views(slides).items():
        view.to_csv(tables[name], sep="\t")
    atlas = cc.simulate.simulate_atlas(n_samples=12, n_genes=300, missing=0).atlas
    model = cc.fit_programs(cc.build_views(cc.pseudobulk(atlas, sample="sample", cell_type="cell_type"), view=tables))
    actual = cc.associate(model, "condition").sort_values("p_value").iloc[0]
    in_disease = model.loadings[actual["factor"]] * (1 if actual["high_in"] == "disease" else -1)
    assert in_disease[list(PLANTED.items())].min() > 0.5
