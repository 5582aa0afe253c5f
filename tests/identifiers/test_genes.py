import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cellchoir.errors import InputError
from cellchoir.identifiers.genes import match_genes
from cellchoir.io.tables.mappings import read_name_maps

SYMBOLS = pd.Index(["CD3E", "LYZ", "TP53"])
ENSEMBL = pd.Index(["ENSG01", "ENSG02", "ENSG03"])
NAMES = ("the atlas", "the bulk")


def match_pairs(reference, query, gene_map=None):
    reference, query = (pd.Index(genes) if isinstance(genes, list) else genes for genes in (reference, query))
    return match_genes(
        reference, query, names=NAMES, min_shared=0, maps=read_name_maps(gene_map=gene_map)
    ).pairs.to_dict()


@pytest.mark.parametrize(
    ("reference", "query"),
    [
        (SYMBOLS, SYMBOLS),
        (SYMBOLS, SYMBOLS.str.lower()),
        (ENSEMBL + ".4", ENSEMBL + ".12"),
        (SYMBOLS, pd.DataFrame({"feature_name": pd.Categorical(SYMBOLS)}, ENSEMBL)),
        (pd.DataFrame({"gene_ids": ENSEMBL}, SYMBOLS), ENSEMBL + ".1"),
        (pd.DataFrame({"gene_symbols": SYMBOLS}, ENSEMBL), pd.DataFrame({"Symbol": SYMBOLS.str.title()}, list("789"))),
        (pd.DataFrame({"entrez_id": [916.0, 4069.0, 7157.0]}, SYMBOLS), pd.Index(["916", "4069", "7157"])),
        (SYMBOLS, ENSEMBL + ".2|" + SYMBOLS),
    ],
)
def test_identifier_kinds_match(reference, query):
    reference_ids, query_ids = (getattr(genes, "index", genes) for genes in (reference, query))
    assert match_pairs(reference, query) == dict(zip(query_ids, reference_ids, strict=True))


def test_ambiguous_names_stay_unmatched():
    assert match_pairs(["AL627309.1"], ["AL627309.2"]) == {}
    assert match_pairs(["Abc", "ABC"], ["abc"]) == match_pairs(["ABC"], ["abc", "Abc"]) == {}
    assert match_pairs(["ABC"], ["abc", "ABC"]) == {"ABC": "ABC"}
    assert (
        match_pairs(pd.DataFrame({"symbol": ["X", "X", None]}, ENSEMBL), pd.DataFrame({"symbol": [None]}, ["X"])) == {}
    )
    assert match_pairs(pd.DataFrame({"hgnc_id": [916], "length": [916]}, ["A"]), ["916"]) == {}


def test_row_numbers_are_not_ids():
    reference, query = (pd.DataFrame({"symbol": symbols}, ["0", "1"]) for symbols in (["A", "B"], ["B", "A"]))
    assert match_pairs(reference, query) == {"1": "0", "0": "1"}


def test_a_gene_found_by_id_gains_none_by_symbol():
    reference, query = pd.DataFrame({"symbol": "X"}, ENSEMBL[:1]), pd.DataFrame({"symbol": "X"}, ENSEMBL)
    assert match_pairs(reference, query) == {"ENSG01": "ENSG01"}


def test_a_gene_map_works_in_either_direction_and_skips_ambiguous_rows():
    table = pd.DataFrame({"a": ["ENSG01", "ENSG02", "ENSG03", "ENSG03"], "b": ["CD3E", "LYZ", "TP53", "LYZ"]})
    for gene_map in (table, table[["b", "a"]]):
        assert match_pairs(SYMBOLS, ENSEMBL + ".5", gene_map=gene_map) == {"ENSG01.5": "CD3E", "ENSG02.5": "LYZ"}
    assert match_pairs(["NEW"], ["OLD", "NEW"], gene_map={"OLD": "NEW"}) == {"OLD": "NEW", "NEW": "NEW"}


@given(order=st.permutations(range(4)))
def test_translation_merges_in_reference_order(order):
    genes = pd.DataFrame({"symbol": ["TP53", "CD3E", "TP53", "XIST"]}, list("abcd")).iloc[order]
    values = pd.DataFrame([[1, 2, 5, 9], [np.nan, 2, np.nan, 9]], columns=list("abcd")).iloc[:, order]
    match = match_genes(SYMBOLS, genes, names=NAMES)
    assert list(match.translate(values)) == ["CD3E", "TP53"]
    np.testing.assert_array_equal(match.translate(values), [[2, 6], [2, np.nan]])
    np.testing.assert_array_equal(match.translate(values, summed=False), [[2, 3], [2, np.nan]])
    assert (match.n_reference, match.n_query, match.n_shared) == (3, 4, 2)
    assert [record.name for record in match.dropped] == ["LYZ", "d"]
    assert "3 through symbol" in match.summary


def test_a_small_overlap_is_refused_with_examples_from_both_sides():
    with pytest.raises(InputError, match=r"Only 0 genes .* the atlas \('CD3E'.* the bulk \('ENSG01'.*--gene-map"):
        match_genes(SYMBOLS, ENSEMBL, names=NAMES)
    with pytest.raises(InputError, match="at least 4"):
        match_genes(SYMBOLS, SYMBOLS, names=NAMES, min_shared=4)
