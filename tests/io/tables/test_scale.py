import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cellchoir.errors import InputError
from cellchoir.io.tables.bulk import read_bulk

TRANSFORMS = {
    "counts": ("counts", lambda x: x),
    "CPM": ("linear", lambda x: x.div(x.sum(axis=1), axis=0) * 1e6),
    "CP10K": ("linear", lambda x: x.div(x.sum(axis=1), axis=0) * 1e4),
    "fractions": ("linear", lambda x: x.div(x.sum(axis=1), axis=0)),
    "log2": ("log", lambda x: np.log2(x + 1)),
    "log CP10K": ("log", lambda x: np.log1p(x.div(x.sum(axis=1), axis=0) * 1e4)),
    "centred log": ("log", lambda x: np.log2(x + 1) - 4),
}
NON_GENE_COLUMNS = [{}, {"years": [35, 38, 71]}, {"years": [25, 38, 31]}, {"depth": 3e7, "PC1": [-80.5, 3, 70]}]


@pytest.mark.parametrize("has_known_genes", [False, True])
@pytest.mark.parametrize("columns", NON_GENE_COLUMNS, ids=str)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_non_gene_columns_do_not_change_the_scale(counts, transform, columns, has_known_genes):
    scale, apply = TRANSFORMS[transform]
    values = apply(counts.T)
    bulk = read_bulk(values.assign(**columns), known_genes=counts.index if has_known_genes else None)
    assert bulk.scale == scale
    assert_frame_equal(bulk.values[counts.index], values)


def test_many_non_gene_columns_are_ignored_if_the_genes_are_known(counts):
    ids = pd.Index([f"ENSG{number:011d}" for number in range(len(counts))])
    clinical = pd.DataFrame(500.5, counts.columns, [f"assay{number}" for number in range(200)])
    bulk = read_bulk(np.log2(counts.T + 1).join(clinical), known_genes=pd.DataFrame({"symbol": counts.index}, ids))
    assert bulk.scale == "log"
    assert [record.name for record in bulk.dropped] == clinical.columns.tolist()


def test_a_library_size_column_does_not_count_towards_the_totals(counts):
    assert_frame_equal(read_bulk(counts.T.assign(library_size=counts.sum(), age=50)).values, counts.T)


def test_a_negative_count_of_a_known_gene_is_rejected(counts):
    counts.iloc[0, 0] = -1
    with pytest.raises(InputError, match="neither counts nor logs"):
        read_bulk(counts.T, known_genes=counts.index)


@pytest.mark.parametrize("name", ["blood_newman", "mouse_immune_petitprez", "rat_tissue_mix_array"])
def test_scales_of_public_data_with_an_age_column(public_data, name):
    values = pd.read_csv(public_data / "deconv" / name / "bulk.tsv.gz", sep="\t", index_col=0).T[:4]
    for scale, apply in list(TRANSFORMS.values())[1:]:
        assert read_bulk(apply(values).assign(years=[35, 50, 64, 71])).scale == scale
