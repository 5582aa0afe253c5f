import anndata
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import cellchoir as cc


def get_excluded(views, kind):
    return set(views.uns["dropped"].query("kind == @kind and code == 'excluded_by_user'")["name"])


def assert_equal_views(actual, expected):
    assert list(actual.mod) == list(expected.mod)
    for name in actual.mod:
        assert_frame_equal(actual[name].to_df(), expected[name].to_df())


def test_filters_equal_filtering_the_input(planted_profiles):
    views = cc.build_views(planted_profiles, subset="batch=A", exclude_genes="^G000[1-4]")
    in_batch, is_matched = planted_profiles.obs["batch"] == "A", planted_profiles.var_names.str.match("G000[1-4]")
    assert_equal_views(views, cc.build_views(planted_profiles[in_batch, ~is_matched].copy()))
    assert get_excluded(views, "gene") == set(planted_profiles.var_names[is_matched])
    assert get_excluded(views, "sample") == set(planted_profiles.obs.loc[~in_batch, "sample"])


def test_values_of_one_column_are_alternatives_and_columns_all_apply(planted_profiles):
    samples = planted_profiles.obs.groupby("sample").first()
    ages = samples["age"].unique()[:16]
    views = cc.build_views(planted_profiles, subset={"age": ages, "condition": "Disease"})
    assert set(views.obs_names) == set(samples.query("age in @ages and condition == 'disease'").index)


def test_genes_are_excluded_by_file_or_exact_symbol(planted_profiles, tmp_path):
    profiles = planted_profiles.copy()
    profiles.var["gene_symbol"] = [f"CD{number}" for number in range(profiles.n_vars)]
    (path := tmp_path / "genes.txt").write_text("\ufeffCD7\r\nG00020\r\nabsent\r\n")
    assert get_excluded(cc.build_views(profiles, exclude_genes=[path, "CD4"]), "gene") == {"G00005", "G00008", "G00020"}


def test_an_excluded_cell_type_leaves_the_composition(planted_profiles):
    views = cc.build_views(planted_profiles, exclude_cell_type=["b"], composition=True)
    assert "B" not in {*views.mod, *views["composition"].var_names}
    assert get_excluded(views, "cell type") == {"B"}


def test_a_subset_of_one_study_is_no_joint_fit(planted_profiles):
    views = cc.build_views(planted_profiles, study="batch", subset="batch=B")
    assert views.uns["settings"]["study"] is None
    assert_equal_views(views, cc.build_views(planted_profiles, subset="batch=B"))


def test_a_table_of_counts_can_be_a_composition_in_the_fit_and_in_projection(planted, planted_profiles):
    table = pd.DataFrame(np.rint(100 * np.exp(planted.scores)))
    model = cc.fit_programs(cc.build_views(planted_profiles, view={"flow:composition": table}), n_factors=3)
    np.testing.assert_allclose(model.views["flow"].sum(axis="columns"), 0, atol=1e-9)
    result = cc.project(model, planted_profiles, view={"flow": table})
    assert_frame_equal(result.scores.loc[model.scores.index], model.scores, atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subset": "batch"}, "Give COL=VALUE"),
        ({"subset": "batch=C"}, "no sample has 'C'.*'A', 'B'"),
        ({"subset": "site=A"}, "no column 'site'"),
        ({"subset": ["donor=D001", "condition=disease"]}, "No sample is in the subset"),
        ({"exclude_cell_type": "Neuron"}, "no cell type 'Neuron'"),
        ({"exclude_cell_type": ["B", "Mφ", "T/NK", "Fibroblast"]}, "leaves no cell type"),
        ({"exclude_genes": "^MT-"}, "matches no gene"),
        ({"exclude_genes": "G"}, "matches every gene"),
        ({"exclude_genes": "G("}, "valid regex"),
        ({"exclude_genes": "absent.txt"}, "absent.txt"),
    ],
)
def test_invalid_filters_are_rejected(planted_profiles, options, message):
    with pytest.raises(cc.InputError, match=message):
        cc.build_views(planted_profiles, **options)


def test_zero_filled_genes_are_unmeasured_and_a_gene_that_is_off_in_one_condition_stays(planted_profiles):
    profiles = planted_profiles.copy()
    switched = profiles.var_names[np.argsort(profiles.X.min(axis=0))[-3:]]
    profiles.X[np.ix_(profiles.obs["condition"] == "healthy", profiles.var_names.isin(switched))] = 0
    first, second = (profiles[profiles.obs["batch"] == name].copy() for name in "AB")
    renamed = profiles.var_names[::50].difference(switched)
    second.var_names = [f"{gene}_new" if gene in renamed else gene for gene in second.var_names]
    views = cc.build_views(anndata.concat([first, second], join="outer", fill_value=0))
    for view in views.mod.values():
        assert not view.var_names.str.removesuffix("_new").isin(renamed).any()
        assert switched.isin(view.var_names).all()
