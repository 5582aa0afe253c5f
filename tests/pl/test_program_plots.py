import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist

import cellchoir as cc


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


def test_the_variance_heatmap_shows_percent_under_the_right_labels(planted_model, ax):
    assert cc.pl.variance(planted_model, ax=ax) is ax
    np.testing.assert_allclose(ax.images[0].get_array(), 100 * planted_model.variance)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(planted_model.variance.index)


def test_each_score_is_drawn_over_its_group(planted_model, ax):
    x, y = cc.pl.scores(planted_model, "Factor1", "condition", ax=ax).collections[0].get_offsets().T
    np.testing.assert_allclose(y, planted_model.scores["Factor1"])
    assert [ax.get_xticklabels()[round(position)].get_text() for position in x] == list(
        planted_model.samples["condition"]
    )


def test_the_sample_map_keeps_the_distances_of_two_factors(ax):
    model = cc.fit_programs(cc.simulate.simulate_views(n_factors=2).views, n_factors=2)
    np.testing.assert_allclose(pdist(cc.pl.sample_map(model, ax=ax).collections[0].get_offsets()), pdist(model.scores))


def test_the_network_links_the_views_that_coordinate(planted_model, ax):
    n_pairs = (np.triu(cc.coordination(planted_model, "Factor1"), 1) >= 0.5).sum()
    assert len(cc.pl.network(planted_model, "Factor1", ax=ax).collections[0].get_segments()) == n_pairs > 0


def test_signature_plots_show_their_tables(planted_model):
    sizes, overlaps = (
        planted_model.analyses[f"signature_{name}"].query("factor == 'Factor1'") for name in ("sizes", "overlaps")
    )
    left, right = Figure().subplots(1, 2)
    assert (
        sum(abs(bar.get_width()) for bar in cc.pl.signature_sizes(sizes, "Factor1", ax=left).patches)
        == sizes["n_genes"].sum()
    )
    image = cc.pl.signature_overlaps(overlaps, "Factor1", ax=right).images[0].get_array()
    assert np.triu(image.filled(0)).sum() == pytest.approx(overlaps.query("direction == 'positive'")["jaccard"].sum())


def test_the_overview_has_scores_variance_and_associations(planted_model):
    figure = cc.pl.overview(planted_model, figure=Figure(layout="constrained"))
    assert [image.get_array().shape[:2] for ax in figure.axes for image in ax.images] == [
        (1, 24),
        (1, 24),
        (3, 24),
        (4, 3),
        (2, 3),
    ]


def test_no_two_annotations_share_a_colour(planted_model):
    figure = cc.pl.sample_clusters(planted_model, ["condition", "batch"], figure=Figure(layout="constrained"))
    colours = [patch.get_facecolor() for patch in figure.legends[0].get_patches()]
    assert len(set(colours)) == len(colours) == planted_model.samples[["condition", "batch"]].nunique().sum()


def test_the_top_loadings_are_the_models(planted_model, ax):
    image = cc.pl.loadings(planted_model, "Factor1", n_genes=12, ax=ax).images[0].get_array()
    views, genes = ([label.get_text() for label in labels] for labels in (ax.get_yticklabels(), ax.get_xticklabels()))
    expected = planted_model.loadings["Factor1"].unstack().loc[views, genes]
    np.testing.assert_allclose(image.filled(np.nan), expected)


def test_associations_are_drawn_as_log_p_values(planted_model, ax):
    tests = planted_model.analyses["associations"]
    image = cc.pl.associations(tests, ax=ax).images[0].get_array()
    assert image.max() == pytest.approx(min(-np.log10(tests["p_adjusted"].min()), 20))


def test_the_evidence_shows_each_candidate_once(planted_model, ax):
    kept, rejected = cc.pl.factor_evidence(planted_model, ax=ax).collections
    assert len(kept.get_offsets()) == planted_model.scores.shape[1]
    assert len(kept.get_offsets()) + len(rejected.get_offsets()) == len(planted_model.factor_evidence)


def test_stability_shows_both_correlations(ax):
    columns = {"factor": ["Factor1"], "lower": 0.5, "upper": 0.9, "reproducibility": 0.7, "agreement": 0.3}
    _, with_model, between_halves = cc.pl.stability(pd.DataFrame(columns), ax=ax).collections
    assert (with_model.get_offsets()[0, 1], between_halves.get_offsets()[0, 1]) == (0.7, 0.3)


def test_enrichment_shows_the_most_significant_sets(ax):
    columns = {"gene_set": list("abc"), "score": [1.0, -4.0, 3.0], "p_value": [0.3, 1e-4, 1e-3], "p_adjusted": 0.02}
    cc.pl.enrichment(pd.DataFrame(columns).assign(factor="Factor1", view="B"), "Factor1", n_sets=2, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["c", "b"]
    assert ax.images[0].get_array().ravel().tolist() == [3, -4]


def test_fold_changes_are_joined_to_loadings_by_gene(planted_model, ax):
    loadings = planted_model.loadings["Factor1"].rename_axis(["view", "gene"])
    tests = loadings.rename("log2_fold_change").reset_index().assign(contrast="b vs a")[::-1]
    x, y = cc.pl.fold_changes(planted_model, tests, "Factor1", ax=ax).collections[0].get_offsets().T
    assert np.corrcoef(x, y)[0, 1] > 0.99


def test_strip_plots_show_their_values(ax):
    table = pd.DataFrame(
        {"log2_ratio": [1.0, 30.0], "view": "B", "silhouette": [0.2, 0.4], "label": "x", "embedding": "e"}
    )
    assert cc.pl.state_independence(table, ax=ax).collections[0].get_offsets()[:, 1].tolist() == [1, 10]
    assert cc.pl.silhouettes(table, ax=Figure().subplots()).collections[0].get_offsets()[:, 1].tolist() == [0.2, 0.4]
