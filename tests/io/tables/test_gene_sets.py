import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cellchoir.errors import InputError
from cellchoir.io.tables.gene_sets import read_gene_sets, write_gmt

SETS = pd.DataFrame({"source": ["T cell, up", "T cell, up", "B"], "target": ["CD3E", "NA", "7157"], "weight": 1.0})


def test_gmt_round_trip(tmp_path):
    write_gmt(SETS, tmp_path / "sets.gmt", {"B": "high in\tcases"})
    assert (tmp_path / "sets.gmt").read_text().endswith("B\thigh in cases\t7157\n")
    assert_frame_equal(read_gene_sets(tmp_path / "sets.gmt"), SETS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("sets.gmt", '\ufeff# mine\r\n"T cell, up"\t\tCD3E\tNA\tCD3E\r\n\r\nB\tna\t7157\t\t\r\n'),
        ("sets.csv", "Gene;Pathway;Weight\nCD3E;T cell, up;1,0\nNA;T cell, up;1,0\n7157;B;1,0\n"),
        ("sets.tsv", "\tgs_name\tgene_symbol\n1\tT cell, up\tCD3E\n2\tT cell, up\tNA\n3\tB\t7157\n"),
    ],
)
def test_file_variants(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert_frame_equal(read_gene_sets(tmp_path / name), SETS)


def test_frames():
    assert_frame_equal(read_gene_sets([SETS[:2].set_index("source"), SETS[2:].assign(target=7157)]), SETS)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SETS.drop(columns="target"), "needs the columns"),
        (SETS.assign(weight=[1, "high", 2]), "'NA', 'high' lacks"),
        (SETS.assign(target="A", weight=[1, 2, 3]), "two weights"),
        ([SETS, SETS], "also has the sets"),
        ([], "No gene sets"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(InputError, match=message):
        read_gene_sets(source)


def test_public_sets(public_data):
    gmt, table = (
        public_data / "atlas" / "gene_sets" / n for n in ("h.all.v7.0.symbols.gmt", "progeny_human_top500.tsv")
    )
    sets, weighted = read_gene_sets([gmt, table]), pd.read_csv(table, sep="\t")
    assert len(sets) == sum(line.count("\t") - 1 for line in gmt.read_text().splitlines()) + len(weighted)
    assert_frame_equal(sets.tail(len(weighted)).reset_index(drop=True), weighted)
