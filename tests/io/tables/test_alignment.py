import numpy as np
import pandas as pd
import pytest

import cellchoir as cc
from cellchoir.io.tables.alignment import align_bulk
from cellchoir.io.tables.mappings import read_name_maps

GENES = pd.DataFrame(index=[f"G{number}" for number in range(120)])


@pytest.fixture
def bulk():
    counts = np.random.default_rng(0).lognormal(4, 2, (3, 120)).round()
    return pd.DataFrame(counts, ["a", "b", "c"], GENES.index)


def test_genes_are_matched_by_label_and_the_rest_recorded(bulk):
    aligned = align_bulk(bulk.iloc[:, :0:-1].assign(other=5), GENES)
    np.testing.assert_array_equal(aligned.values, bulk.iloc[:, 1:])
    assert {record.name for record in aligned.dropped} == {"G0", "other"}
    assert "(120) and" in aligned.overlap
    assert ": 119 (" in aligned.overlap


@pytest.mark.parametrize("prefix", ["G", "id_G"])
def test_lengths_may_come_under_either_side_s_names(bulk, prefix):
    lengths = pd.Series({f"{prefix}{number}": 100.0 + number for number in range(119, 0, -1)})
    gene_map = {f"id_{gene}": gene for gene in GENES.index}
    aligned = align_bulk(bulk.add_prefix("id_"), GENES, maps=read_name_maps(gene_map=gene_map), gene_lengths=lengths)
    np.testing.assert_array_equal(aligned.lengths, [np.nan, *range(101, 220)])


def test_an_empty_sample_is_recorded(bulk):
    bulk.loc["b"] = 0
    aligned = align_bulk(bulk, GENES)
    assert aligned.values.index.tolist() == ["a", "c"]
    assert [record[:2] for record in aligned.dropped] == [("sample", "b")]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (np.log1p, "looks like log values"),
        (lambda bulk: np.log1p(bulk) - 3, "has negative values"),
        (lambda bulk: bulk.add_prefix("x"), r"Only 0 genes are shared by the reference \('G0'.*the bulk \('xG0'"),
        (lambda bulk: 0 * bulk, "every gene shared with the reference"),
    ],
)
def test_unusable_values_are_refused(bulk, corrupt, message):
    with pytest.raises(cc.InputError, match=message):
        align_bulk(corrupt(bulk), GENES)
