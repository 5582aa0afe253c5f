from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import cellchoir as cc


def collect_points(ax, is_selected):
    return sorted(tuple(point) for line in ax.lines if is_selected(line) for point in line.get_xydata())


def test_new_samples_are_filled_and_reference_samples_open(classified):
    ax = cc.pl.projected_samples(classified, factors=["Factor3", "Factor1"], ax=Figure().subplots())
    for scores, is_open in ((classified.scores, False), (classified.reference_scores, True)):
        points = collect_points(
            ax, lambda line, is_open=is_open: line.get_marker() != "x" and (line.get_mfc() == "none") == is_open
        )
        assert points == sorted(map(tuple, scores[["Factor3", "Factor1"]].to_numpy()))


def test_misfit_is_drawn_worst_first_under_the_sample_names(classified):
    ax = cc.pl.projection_misfit(classified, ax=Figure().subplots())
    expected = classified.diagnostics["misfit"].sort_values(ascending=False)
    np.testing.assert_allclose([y for _, y in collect_points(ax, lambda line: line.get_marker() in "oX")], expected)
    assert [label.get_text() for label in ax.get_xticklabels()] == list(expected.index)


def test_the_area_under_each_curve_is_the_reported_auprc(classified):
    ax = cc.pl.precision_recall(classified, ax=Figure().subplots())
    curves = [line.get_data() for line in ax.lines if not line.get_label().startswith("_")]
    areas = [np.diff(recall) @ precision[1:] for recall, precision in curves]
    np.testing.assert_allclose(areas, classified.performance.query("set == 'new'")["auprc"])
    with pytest.raises(cc.InputError, match="no classifier"):
        cc.pl.precision_recall(replace(classified, performance=None), ax=Figure().subplots())
