from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure

import cellchoir as cc


@pytest.mark.parametrize(("n_samples", "n_types"), [(1, 1), (50, 3)])
def test_plots_and_report_draw_any_size(n_samples, n_types, tmp_path):
    data = cc.simulate.simulate_mixtures(content=[1] * n_types, n_samples=n_samples, n_genes=300, n_cells=30)
    result = cc.deconvolve(data.reference, data.bulk, cell_type="cell_type", content="equal")
    without_intervals = replace(result, intervals=result.intervals.iloc[:0])
    for plot, source in (
        (cc.pl.stacked_fractions, result),
        (cc.pl.fraction_intervals, without_intervals),
        (cc.pl.fit_diagnostics, result),
        (cc.pl.fractions_against_truth, cc.score_fractions(result, data.cell_fractions)),
    ):
        ax = Figure().subplots()
        assert plot(source, ax=ax) is ax
        assert ax.has_data()
    cc.write_report(result, tmp_path / "report.html")
    assert "RNA content was taken as equal" in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def result():
    data = cc.simulate.simulate_mixtures(content={"a": 3, "b": 1}, n_samples=6, n_genes=300, n_cells=30)
    metadata = pd.DataFrame({"arm": list("xxxyyy")}, data.bulk.index)
    result = cc.deconvolve(data.reference, data.bulk, cell_type="cell_type", metadata=metadata, covariate="arm")
    scores = pd.DataFrame({"Factor1": np.arange(6.0)}, data.bulk.index)
    return replace(result, scores=scores, score_sd=0.5 + 0 * scores)


def test_bars_are_the_fractions_and_are_labelled_as_rna_without_content(result):
    ax = cc.pl.stacked_fractions(result, ax=Figure().subplots())
    heights = [bar.get_height() for bar in ax.patches]
    np.testing.assert_allclose(sorted(heights), np.sort(result.cell_fractions, axis=None))
    assert ax.get_ylabel() == "Share of cells"
    rna_only = replace(result, cell_fractions=None)
    assert cc.pl.stacked_fractions(rna_only, ax=Figure().subplots()).get_ylabel() == "Share of RNA"


def test_interval_plots_draw_the_limits(result):
    ax = cc.pl.fraction_intervals(result, ax=Figure().subplots())
    drawn = np.concatenate([np.array(lines.get_segments())[:, 0, 0] for lines in ax.collections])
    np.testing.assert_allclose(np.sort(drawn), np.sort(result.intervals["lower"]))
    ax = cc.pl.score_intervals(result, ax=Figure().subplots())
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[:, 1, 0], np.arange(6) + 0.5)


def test_group_values_draws_every_sample(result):
    ax = cc.pl.group_values(result, "Factor1", "arm", state=True, ax=Figure().subplots())
    points = np.concatenate([each.get_offsets()[:, 1] for each in ax.collections if isinstance(each, PathCollection)])
    np.testing.assert_allclose(np.sort(points), np.arange(6))


def test_flagged_samples_have_their_own_marker(result):
    diagnostics = result.diagnostics.assign(flagged=[True] + [False] * 5)
    ax = cc.pl.fit_diagnostics(replace(result, diagnostics=diagnostics), ax=Figure().subplots())
    assert [len(line.get_xdata()) for line in ax.lines] == [5, 1]


def test_estimates_are_drawn_against_the_truth(result):
    truth = result.cell_fractions.iloc[::-1].set_axis(result.cell_fractions.index)
    ax = cc.pl.fractions_against_truth(cc.score_fractions(result, truth), ax=Figure().subplots())
    np.testing.assert_allclose(
        ax.collections[0].get_offsets(), np.column_stack([truth["a"], result.cell_fractions["a"]])
    )
