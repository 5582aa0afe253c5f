import re

import pandas as pd
import pytest

from cellchoir.identifiers.genes import get_gene_symbols, match_gene_pattern, match_genes, merge_gene_annotations
from cellchoir.io.tables.bulk import read_bulk

SYMBOLS = pd.Index(["CD3E", "MT-CO1", "HLA-A", "RPL3", "XIST", "NKX2-1"])
IDS = pd.Index([f"ENSG{number:011d}" for number in range(6)])
NAMES = ("the atlas", "the bulk")
ANNOTATED = {
    "Description": pd.DataFrame({"Description": SYMBOLS}, IDS),
    "any name": pd.DataFrame({"biotype": "coding", "locus": "1:" + IDS, "label": pd.Categorical(SYMBOLS)}, IDS),
    "misleading name": pd.DataFrame({"gene_name": IDS + " protein", "short": SYMBOLS}, IDS),
    "id, then symbol": pd.DataFrame(index=IDS + ".3_" + SYMBOLS),
    "symbol, then id": pd.DataFrame(index=SYMBOLS + " (" + IDS + ")"),
    "row numbers": pd.DataFrame({"x": SYMBOLS}, list("012345")),
}


@pytest.mark.parametrize("genes", ANNOTATED.values(), ids=ANNOTATED)
def test_symbols_are_found_in_any_column_of_either_input(genes):
    assert match_genes(SYMBOLS, genes, names=NAMES).pairs.to_dict() == dict(zip(genes.index, SYMBOLS, strict=True))
    assert match_genes(genes, SYMBOLS, names=NAMES).pairs.tolist() == genes.index.tolist()
    assert get_gene_symbols(genes).equals(SYMBOLS)
    assert match_gene_pattern(genes, re.compile("MT-.*")).tolist() == [False, True, False, False, False, False]


def test_an_undeclared_column_adds_nothing_to_a_match_by_id():
    query = pd.DataFrame({"nearest": SYMBOLS}, [*SYMBOLS[:5], "LINC1"])
    assert match_genes(SYMBOLS, query, names=NAMES).pairs.tolist() == SYMBOLS[:5].tolist()
    assert get_gene_symbols(query).equals(query.index)


@pytest.mark.parametrize("query", [ANNOTATED["Description"], pd.DataFrame({"gene_id": IDS}, SYMBOLS)])
def test_a_reference_without_symbols_takes_those_of_the_query(query):
    reference = pd.DataFrame(index=IDS[::-1])
    merged = merge_gene_annotations(reference, query, match_genes(reference, query, names=NAMES))
    assert get_gene_symbols(merged).equals(SYMBOLS[::-1])
    assert reference.columns.empty


def test_symbols_that_r_altered_match():
    assert match_genes(SYMBOLS, SYMBOLS.str.replace("-", "."), names=NAMES).pairs.tolist() == SYMBOLS.tolist()


@pytest.mark.parametrize("query", [SYMBOLS.str.title(), pd.DataFrame({"x": SYMBOLS.str.title()}, IDS)])
def test_pairing_by_case_is_reported(query):
    match = match_genes(SYMBOLS, query, names=NAMES)
    assert "6 gene symbols of the atlas and the bulk were paired by letter case" in match.summary
    assert match.summary.endswith(match.warnings[0])
    assert not match_genes(SYMBOLS, SYMBOLS, names=NAMES).warnings


@pytest.mark.parametrize("has_gencode_ids", [False, True])
def test_symbols_of_transcripts_reach_their_genes(tmp_path, has_gencode_ids):
    table = pd.DataFrame({"tx": IDS.str.replace("G", "T"), "gene": IDS, "gene_name": SYMBOLS})
    ids = table["tx"] + "|g|-|-|name-201|" + SYMBOLS + "|9|" if has_gencode_ids else table["tx"]
    pd.DataFrame({"Name": ids, "TPM": 1, "NumReads": 2}).to_csv(tmp_path / "quant.sf", sep="\t", index=False)
    table.iloc[:, : 2 if has_gencode_ids else 3].to_csv(tmp_path / "tx2gene.csv", header=False, index=False)
    genes = read_bulk(tmp_path / "quant.sf", transcripts=tmp_path / "tx2gene.csv").genes
    assert match_genes(SYMBOLS, genes, names=NAMES).pairs.index.equals(IDS)
