import re
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import cellchoir as cc


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


@pytest.fixture(scope="module")
def model(planted_model):
    rng = np.random.default_rng(0)
    columns = {
        "subject": np.repeat([f"p{index}" for index in range(8)], 3),
        "day": np.tile([0.0, 7.0, 30.0], 8),
        "stage": np.tile(["mild", "moderate", "deceased"], 8),
        "arm": np.repeat(["drug", "placebo"], 12),
        "months": rng.integers(1, 12, 24).astype(float),
        "died": rng.random(24) < 0.7,
    }
    return replace(planted_model, samples=planted_model.samples.assign(**columns))


def test_scores_follow_the_stated_order_and_join_each_donor(model, ax):
    order = ["mild", "moderate", "deceased"]
    cc.pl.scores(model, "Factor1", "stage", donor="subject", colour="arm", order=order, ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == order
    paths = np.array(ax.collections[-1].get_segments())
    np.testing.assert_allclose(paths[..., 1].ravel(), model.scores["Factor1"])
    assert (paths[..., 0].round() == [0, 1, 2]).all()
    np.testing.assert_allclose(np.diff(paths[..., 0]), 1)
    points = np.vstack([collection.get_offsets() for collection in ax.collections[:3]])
    np.testing.assert_allclose(np.unique(points, axis=0), np.unique(paths.reshape(-1, 2), axis=0))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["drug", "placebo"]


def test_an_incomplete_order_is_refused(model, ax):
    with pytest.raises(cc.InputError, match="each level of 'stage'"):
        cc.pl.scores(model, "Factor1", "stage", order=["mild"], ax=ax)


def test_a_time_course_shows_each_groups_means(model, ax):
    drug, _ = cc.pl.time_course(model, "Factor1", "day", colour="arm", donor="subject", ax=ax).containers
    np.testing.assert_allclose(
        np.array(drug[0].get_ydata(), float), model.scores["Factor1"].to_numpy()[:12].reshape(4, 3).mean(axis=0)
    )


def test_survival_curves_are_scipys_kaplan_meier_estimates(model, ax):
    low, _ = cc.pl.survival_curves(model, "Factor1", "months", "died", ax=ax).lines
    group = model.samples[model.scores["Factor1"] <= model.scores["Factor1"].median()]
    expected = stats.ecdf(stats.CensoredData.right_censored(group["months"], ~group["died"])).sf
    np.testing.assert_allclose(low.get_ydata()[1:], expected.evaluate(low.get_xdata()[1:]))


def test_survival_curves_read_events_as_the_tests_do(model):
    words = model.samples["died"].map({True: "1:DECEASED", False: "0:LIVING"})
    model = replace(model, samples=model.samples.assign(status=words, code=model.samples["died"] + 1))
    expected, *others = (
        cc.pl.survival_curves(model, "Factor1", "months", event, ax=Figure().subplots()).lines[0].get_ydata()
        for event in ("died", "status", "code")
    )
    np.testing.assert_array_equal(others, [expected, expected])


def test_irregular_times_are_averaged_in_bins(model, ax):
    model = replace(model, samples=model.samples.assign(day=np.arange(24.0)))
    x, y = cc.pl.time_course(model, "Factor1", "day", ax=ax).containers[0][0].get_data()
    np.testing.assert_allclose(np.array(x, float), np.arange(24).reshape(6, 4).mean(axis=1))
    np.testing.assert_allclose(np.array(y, float), model.scores["Factor1"].to_numpy().reshape(6, 4).mean(axis=1))


def test_long_labels_stay_distinct_and_inside_a_new_figure(model):
    names = [f"naive thymus-derived CD{number}-positive, alpha-beta T cell" for number in range(24)]
    model = replace(model, samples=model.samples.assign(group=names, other=names[::-1]))
    ax = cc.pl.scores(model, "Factor1", "group", colour="other")
    ax.figure.draw_without_rendering()
    plt.close(ax.figure)
    for texts in (ax.get_xticklabels(), ax.get_legend().get_texts()):
        boxes = [text.get_window_extent() for text in texts]
        assert len({text.get_text() for text in texts}) == 24
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
        assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_a_figure_of_the_callers_keeps_its_size(model):
    figure = Figure(figsize=(1.5, 1.5))
    cc.pl.coverage(model, ax=figure.subplots())
    assert figure.get_size_inches().tolist() == [1.5, 1.5]


def test_two_groups_keep_distinct_colours_beside_many_levels(model):
    columns = {name: [f"{name}{index}" for index in range(24)] for name in ("first", "second")}
    model = replace(model, samples=model.samples.assign(**columns))
    figure = cc.pl.sample_clusters(model, ["first", "second", "arm"], figure=Figure())
    colours = np.array([patch.get_facecolor() for patch in figure.legends[0].get_patches()])
    assert len(np.unique(colours, axis=0)) == 50
    assert np.linalg.norm(colours[-1] - colours[-2]) > 0.5


def test_the_forest_plot_shows_one_factors_intervals(ax):
    table = pd.DataFrame(
        {"factor": ["Factor1", "Factor2"], "term": "age", "estimate": 1.0, "lower": [0, -3], "upper": 2}
    )
    assert np.array(cc.pl.coefficients(table, "Factor2", ax=ax).collections[0].get_segments()).tolist() == [
        [[-3, 0], [2, 0]]
    ]


def test_coverage_shows_the_cell_counts(model, ax):
    image = cc.pl.coverage(model, ax=ax).images[0].get_array()
    np.testing.assert_allclose((10**image).filled(0), model.preparation["cell_counts"].T)


@pytest.mark.parametrize("count", [2, 5, 12, 40])
def test_group_labels_do_not_overlap(model, count):
    labels = [f"a long level name {index % count}" for index in range(80)]
    figure = Figure(figsize=(3.2, 3), layout="constrained")
    ax = cc.pl.state_independence(pd.DataFrame({"log2_ratio": np.arange(80.0), "view": labels}), ax=figure.subplots())
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(boxes) == count
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))


def test_every_public_plot_is_called_by_a_test():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parents[1].rglob("test_*.py"))
    assert not set(cc.pl.__all__) - set(re.findall(r"\bpl\.(\w+)", source))
