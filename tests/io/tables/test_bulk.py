import csv
import gzip

import anndata
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from cellchoir.errors import InputError
from cellchoir.io.tables import matrix, sheet
from cellchoir.io.tables.bulk import read_bulk
from cellchoir.io.tables.scale import detect_scale

CLEAN = "gene\t001\tNA\tnaïve 3\nCD3E\t1200.5\t3\t0\nLYZ\t7.25\t90\t1\nGC\t0\t55\t12\nIDS\t8\t0.5\t400\n"
VALUES = pd.DataFrame(
    [[1200.5, 7.25, 0, 8], [3, 90, 55, 0.5], [0, 1, 12, 400]], ["001", "NA", "naïve 3"], ["CD3E", "LYZ", "GC", "IDS"]
).astype(float)
ROWS = [line.split("\t") for line in CLEAN.splitlines()]


def join_rows(rows, delimiter="\t"):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def quote_rows(rows):
    return [[f'"{cell}"' for cell in row] for row in rows]


def insert_column(title, cells, index=1):
    return join_rows([*row[:index], cell, *row[index:]] for row, cell in zip(ROWS, [title, *cells], strict=True))


VARIANTS = {
    "clean": CLEAN,
    "commas": join_rows(ROWS, ","),
    "commas and spaces": join_rows(ROWS, ", "),
    "all quoted": join_rows(quote_rows(ROWS), ","),
    "semicolons": join_rows(ROWS, ";"),
    "decimal commas": join_rows(ROWS, ";").replace(".", ","),
    "decimal commas between tabs": CLEAN.replace(".", ","),
    "thousands commas": CLEAN.replace("1200.5", "1,200.5"),
    "thousands points": join_rows(ROWS, ";").replace(".", ",").replace("1200", "1.200"),
    "delimiter hint": "sep=;\n" + join_rows(ROWS, ";"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows code page": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ï", "i\N{COMBINING DIAERESIS}"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Table 1: expression, all samples\n\n" + CLEAN,
    "padded title": "Expression\t\t\t\n\t\t\t\n" + CLEAN,
    "comments": "# made on Monday\n# by a script\n" + CLEAN,
    "hash before the header": "#" + CLEAN,
    "groups above the header": "\tcontrol\tcontrol\tcase\n" + CLEAN,
    "groups below the header": join_rows([ROWS[0], ["group", "control", "control", "case"], *ROWS[1:]]),
    "units below the header": join_rows([ROWS[0], ["", "TPM", "TPM", "TPM"], *ROWS[1:]]),
    "empty rows": CLEAN.replace("\nLYZ", "\n\n\t\t\t\nLYZ") + "\t\t\t\n\n",
    "empty columns": join_rows(["", *row[:2], "", *row[2:], "", ""] for row in ROWS),
    "empty corner": CLEAN.removeprefix("gene"),
    "R's short header": CLEAN.removeprefix("gene\t"),
    "R's short header, padded": join_rows([[*ROWS[0][1:], ""], *ROWS[1:]]),
    "R's write.table": join_rows(quote_rows([ROWS[0][1:], *ROWS[1:]]), " "),
    "row numbers": insert_column("", "1234", index=0),
    "length": insert_column("Length", ["900", "1500", "700", "2000"]),
    "Entrez ids": insert_column("Entrez Gene ID", ["916", "4069", "NA", "3423"]),
    "notes": insert_column("Remarks", ["ok", "", "low", "ok"], index=4),
    "total column": insert_column("Total", ["1203.5", "98.25", "67", "408.5"], index=4),
    "total row": CLEAN + "Total\t1215.75\t148.5\t413\n",
    "transposed": join_rows(zip(*ROWS, strict=True)),
    "transposed, with lengths": join_rows(zip(*ROWS, strict=True)) + "Length\t900\t1500\t700\t2000\n",
    "repeated gene": CLEAN.replace("LYZ\t7.25\t90", "LYZ\t7\t40") + "LYZ\t0.25\t50\t0\n",
    "GEO series matrix": '!Series_title\t"A study"\n!Sample_title\t"a"\t"b"\t"c"\n!series_matrix_table_begin\n'
    + CLEAN.replace("gene", '"ID_REF"')
    + "!series_matrix_table_end\n",
}


def get_dropped_names(bulk):
    return [record.name for record in bulk.dropped]


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_equals_the_clean_table(write_file, variant):
    bulk = read_bulk(write_file(VARIANTS[variant]))
    assert_frame_equal(bulk.values, VALUES)
    assert bulk.genes.index.equals(VALUES.columns)
    assert bulk.samples.index.equals(VALUES.index)


def test_gzip(write_file):
    assert_frame_equal(read_bulk(write_file(gzip.compress(CLEAN.encode()), "bulk.tsv.gz")).values, VALUES)


def test_workbook_with_notes_a_margin_and_a_date(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    data = book.create_sheet("data")
    for row in [[], ROWS[0], *([gene, *VALUES[gene]] for gene in VALUES), [pd.Timestamp("2021-03-01"), 1, 2, 3]]:
        data.append([None, *row])
    book.save(tmp_path / "bulk.xlsx")
    bulk = read_bulk(tmp_path / "bulk.xlsx")
    assert_frame_equal(bulk.values, VALUES)
    assert "date" in bulk.dropped[0].reason

    book.create_sheet("more").append(["gene", "S1"])
    book.save(tmp_path / "bulk.xlsx")
    with pytest.raises(InputError, match=r"one sheet.*'data', 'more'"):
        read_bulk(tmp_path / "bulk.xlsx")


@pytest.mark.parametrize("date", ["1-Mar", "02-Sep", "Sep-02", "01. Mrz", "3/1/2021", "2021-09-02 00:00:00", "44256"])
def test_genes_turned_into_dates_are_reported(write_file, date):
    genes = ["MARCH1", "SEPT2", "DEC1", "Oct4", *(f"G{i}" for i in range(30))]
    bulk = read_bulk(write_file(join_rows([["gene", "S1"], *([gene, "5"] for gene in [date, *genes])])))
    assert list(bulk.values) == genes
    assert [(record.name, "date" in record.reason) for record in bulk.dropped] == [(date, True)]


def test_missing_values_exclude_their_gene_or_sample(write_file):
    bulk = read_bulk(write_file("gene,S1,S2,S3\nA,1,2,\nB,NA,4,\nC,5,6,\n"))
    assert bulk.values.to_dict("list") == {"A": [1, 2], "C": [5, 6]}
    assert get_dropped_names(bulk) == ["S3", "B"]


def test_known_genes_show_the_orientation(write_file):
    path = write_file(",a,b,c\nx,1,2,3\ny,4,5,6\n")
    assert list(read_bulk(path).values) == list(read_bulk(path, known_genes=["X"]).values) == ["x", "y"]
    assert list(read_bulk(path, known_genes=pd.Index(["A", "B"])).values) == ["a", "b", "c"]


def test_repeated_logs_are_averaged(write_file):
    bulk = read_bulk(write_file("gene,S1\nA,2.5\nB,7.1\nA,3.5\n"))
    assert (bulk.scale, bulk.values.loc["S1", "A"]) == ("log", 3)


def test_counts_stay_exact(write_file):
    assert read_bulk(write_file(f"gene,S1\nA,{2**40 + 1}\nA,2\n")).values.loc["S1", "A"] == 2**40 + 3


@pytest.mark.parametrize(("forward", "reverse", "expected"), [(48, 50, 100), (2, 95, 95), (96, 1, 96)])
def test_star_counts_follow_the_library_strand(write_file, forward, reverse, expected):
    summary = "N_unmapped\t9\t9\t9\nN_multimapping\t5\t5\t5\nN_noFeature\t3\t900\t4\nN_ambiguous\t1\t0\t1\n"
    bulk = read_bulk(write_file(f"{summary}G1\t100\t{forward}\t{reverse}\n", "S1_ReadsPerGene.out.tab"))
    assert bulk.values.to_dict() == {"G1": {"S1": expected}}


@pytest.mark.parametrize("header", ["", "gene\tcount\n", "gene\tsame title\n"])
@pytest.mark.parametrize("name", ["{}.counts.txt", "{}/counts.txt"])
def test_one_file_per_sample(write_file, header, name):
    files = {"S1": "A\t1\nB\t2\nC\t9\n__no_feature\t7\n", "S2": "B\t4\nA\t3\n__no_feature\t8\n"}
    bulk = read_bulk([write_file(header + text, name.format(sample)) for sample, text in files.items()])
    assert bulk.values.to_dict("index") == {"S1": {"A": 1, "B": 2}, "S2": {"A": 3, "B": 4}}
    assert get_dropped_names(bulk) == ["__no_feature", "C"]


def test_transcripts_are_summed_and_weight_the_length(write_file):
    quant = "Name\tLength\tEffectiveLength\tTPM\tNumReads\nENST01.2\t1000\t1\t1\t10.5\nENST02.1\t3000\t1\t1\t31.5\n"
    path = write_file(quant, "S1/quant.sf")
    bulk = read_bulk(path, transcripts={"ENST01": "A", "ENST02.7": "A"})
    assert (bulk.values.to_dict(), bulk.scale) == ({"A": {"S1": 42}}, "counts")
    assert bulk.genes.loc["A", "length"] == pytest.approx(2000)
    with pytest.raises(InputError, match="--transcripts"):
        read_bulk(path)
    with pytest.raises(InputError, match="not in the transcript table"):
        read_bulk(path, transcripts={"NM_1": "A"})


def test_kallisto_with_a_transcript_table_in_either_direction(write_file):
    path = write_file(
        "target_id\tlength\teff_length\test_counts\ttpm\nENST01.2|ENSG01|\t900\t700\t4.5\t1\n", "S1/abundance.tsv"
    )
    assert read_bulk(path, transcripts={"A": "ENST01"}).values.to_dict() == {"A": {"S1": 4.5}}


def test_frames_and_series_are_left_untouched():
    frame = VALUES.copy()
    bulk = read_bulk(frame)
    bulk.values.iloc[0, 0] = -1
    assert_frame_equal(frame, VALUES)
    assert_frame_equal(read_bulk(frame.T).values, VALUES)
    assert_frame_equal(read_bulk(frame.loc["001"]).values, VALUES.iloc[:1])


@pytest.mark.parametrize("store", [np.array, scipy.sparse.csr_matrix, scipy.sparse.csc_array])
def test_anndata_in_memory_and_on_disk(tmp_path, store):
    obs = pd.DataFrame({"age": [30, 40, 50]}, VALUES.index)
    var = pd.DataFrame({"gene_length": [1, 2, 3, 4]}, VALUES.columns)
    data = anndata.AnnData(store(VALUES.to_numpy()), obs, var)
    data.write_h5ad(tmp_path / "bulk.h5ad")
    for source in (data, tmp_path / "bulk.h5ad"):
        bulk = read_bulk(source)
        assert_frame_equal(bulk.values, VALUES)
        assert_frame_equal(bulk.samples, obs)
        assert bulk.genes["length"].tolist() == [1, 2, 3, 4]


def test_scales():
    rng = np.random.default_rng(0)
    means = rng.lognormal(0, 1.5, 2000)
    deep, shallow = (rng.poisson(depth * means, (4, 2000)).astype(float) for depth in (300, 0.05))
    shares = deep / deep.sum(axis=1, keepdims=True)
    estimated = shallow + 0.37 * (rng.random(shallow.shape) < 0.1) * (shallow > 0)
    cases = {
        "counts": [deep, shallow, estimated],
        "linear": [shares, shares * 1e6, shares[:, :1500] * 1e6, shares[:, :1500]],
        "log": [np.log2(deep + 2), np.log2(shallow + 1), np.log1p(shares * 1e4), np.log2(shares * 1e6 + 0.1)],
    }
    for scale, matrices in cases.items():
        assert [detect_scale(values, "bulk") for values in matrices] == [scale] * len(matrices)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no columns"),
        ("gene,S1,S2\n", "no data"),
        (bytes(range(256)) * 9, "not a text table"),
        ("A\t1\t2\nB\t3\t4\n", "has no name"),
        ("S1\tS2\n1\t2\n3\t4\n", "first column"),
        ("gene,S1,S1\nA,1,2\n", "'S1' appears more than once"),
        ("gene,S1,S2\nA,1,about 5\nB,1,2\nC,1,2\n", "'A', 'about 5' in column 'S2'"),
        ("gene\tS1\nA\t1,234\nB\t56\n", "'1,234' could have"),
        ("gene\tS1\nA\t1.234\nB\t56\n", "'1.234' could have"),
        ("gene;S1;S2\nA;1,5;2.5\nB;1;2\n", "mixes decimal"),
        ("gene,S1,S2\nA,1,\nB,2,\nC,3,4\n", "most genes lack a value.*'S2'"),
        ("gene,S1\nA,-3\nB,5000\n", "neither counts nor logs"),
        ('gene\tS1\n"A\t1\nB\t2\nC\t3\n', "quoted field at line 2"),
        ("gene,S1\n" + "A,1\n" * 300 + "B,1,2\n", "Expected 2 fields in line 302"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_refusals_name_the_file_and_the_cause(write_file, content, message):
    with pytest.raises(InputError, match=f"table.txt: .*{message}"):
        read_bulk(write_file(content))


@pytest.mark.parametrize("name", ["bulk.tsv.gz", "bulk.xlsx", "bulk.h5ad"])
def test_damaged_and_absent_files(write_file, tmp_path, name):
    for path in (write_file(gzip.compress(CLEAN.encode())[:30], name), tmp_path / "absent" / name):
        with pytest.raises(InputError, match=f"{name}: cannot be read"):
            read_bulk(path)


def test_files_must_agree(write_file):
    counts = write_file("gene,S1\nA,100\nB,2\n")
    for other, message in [("gene,S2\nA,6.5\nB,1.2\n", "scales"), ("gene,S2\nX,1\nY,2\n", "share only 0 genes")]:
        with pytest.raises(InputError, match=message):
            read_bulk([counts, write_file(other, "other.csv")])
    with pytest.raises(InputError, match="more than once"):
        read_bulk([counts, counts])


def test_limits(write_file, monkeypatch):
    with pytest.raises(InputError, match="over the limit"):
        read_bulk(write_file("gene,S1\n" + "A,1\n" * (matrix.MAX_LABELS + 1)))
    with pytest.raises(InputError, match="over the limit"):
        read_bulk(anndata.AnnData(scipy.sparse.csr_matrix((20_000, 20_000))))
    monkeypatch.setattr(sheet, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read_bulk(write_file(gzip.compress(CLEAN.encode() * 100), "bulk.tsv.gz"))


UNUSUAL_NAMES = ["001", "NA", "1e3", "T cell", "a,b", 'the "best"', "naïve", "x;y", "None", "#7", "S-1", "it's"]


@given(
    samples=st.lists(st.sampled_from(UNUSUAL_NAMES), min_size=1, max_size=6, unique=True),
    genes=st.permutations(["ACTB", "NA", "HLA-A", "AL627309.1", "7SK", "GAPDH", "nan"]),
    delimiter=st.sampled_from("\t,;"),
    transposed=st.booleans(),
)
def test_unusual_labels_round_trip_in_any_order(tmp_path_factory, samples, genes, delimiter, transposed):
    values = pd.DataFrame(np.random.default_rng(0).poisson(50, (len(samples), 7)), samples, genes).astype(float)
    path = tmp_path_factory.mktemp("odd") / "bulk.csv"
    (values if transposed else values.T).to_csv(path, sep=delimiter, index_label="id")
    assert_frame_equal(read_bulk(path).values, values)


def read_raw_rows(path, skip=0):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return list(csv.reader(file, delimiter="\t"))[skip:]


@pytest.mark.parametrize(
    ("name", "skip", "columns", "not_genes", "first_sample", "scale"),
    [
        ("featureCounts.txt", 2, slice(6, 12), (), "HBR_1", "counts"),
        ("htseq_counts.txt", 0, slice(1, 2), "__", "htseq", "counts"),
        ("ERR188021.genes.results", 1, slice(4, 5), (), "ERR188021", "counts"),
        ("GSE60450_Lactation-GenewiseCounts.txt", 1, slice(2, 14), (), "MCL1-DG_BC2CTUACXX_ACTTGA_L002_R1", "counts"),
        # This gene has a sample's name where a number should be.
        ("GSE55296_count_data.txt.gz", 1, slice(2, 38), "ENSG00000002549", "G114", "linear"),
    ],
)
def test_foreign_tables(public_data, name, skip, columns, not_genes, first_sample, scale):
    path = public_data / "atlas" / "foreign_files" / name
    rows = [row for row in read_raw_rows(path, skip) if row[0] and not row[0].startswith(not_genes)]
    bulk = read_bulk(path)
    np.testing.assert_allclose(bulk.values.sum(axis=1), np.array([row[columns] for row in rows], float).sum(axis=0))
    assert list(bulk.values) == [row[0] for row in rows]
    assert (bulk.values.index[0], bulk.scale) == (first_sample, scale)


def test_foreign_salmon(public_data):
    directory = public_data / "atlas" / "foreign_files" / "salmon"
    genes = dict(line.split(",") for line in (directory / "tx2gene.csv").read_text().splitlines())
    totals = {}
    for row in read_raw_rows(directory / "ERR188021" / "quant.sf", 1):
        if row[0] in genes:
            totals[genes[row[0]]] = totals.get(genes[row[0]], 0) + float(row[4])
    values = read_bulk(directory / "ERR188021" / "quant.sf", transcripts=directory / "tx2gene.csv").values
    np.testing.assert_allclose(values.loc["ERR188021", list(totals)], list(totals.values()))
    assert values.shape == (1, len(totals))


@pytest.fixture
def many_genes():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(3, 2, (300, 1)), (300, 3))
    table = pd.DataFrame(counts, [f"G{number}" for number in range(300)], ["a", "b", "score 2"])
    return table, rng.lognormal(7, 1, 300).round()


@pytest.mark.parametrize(("title", "index"), [("mappable_bp", 0), ("GC.fraction", 4), ("cds_len", 2), ("whatever", 0)])
def test_numbers_that_describe_the_genes_are_not_a_sample(write_file, many_genes, title, index):
    table, lengths = many_genes
    annotated = table.copy()
    annotated.insert(0, "biotype", "coding")
    annotated.insert(index, title, lengths)
    bulk = read_bulk(write_file(annotated.to_csv(sep="\t")))
    assert_frame_equal(bulk.values, table.T.astype(float))
    assert {record.name for record in bulk.dropped} == {"biotype", title}


def test_an_uncorrelated_sample_is_kept_with_a_warning(write_file, many_genes, caplog):
    table, noise = many_genes
    assert len(read_bulk(write_file(table.assign(d=noise, empty=0).to_csv(sep="\t"))).values) == 5
    assert "'d' is read as a sample" in caplog.text


@pytest.mark.parametrize("word", ["oops", "True"])
def test_a_non_numeric_field_excludes_only_its_row(write_file, word):
    table = pd.DataFrame(np.arange(4000).reshape(-1, 2) / 8, [f"G{number}" for number in range(2000)], ["a", "b"])
    bulk = read_bulk(write_file(table.to_csv(sep="\t").replace("\t400.125\n", f"\t{word}\n")))
    assert_frame_equal(bulk.values, table.drop("G1600").T)
    assert [(record.name, word in record.reason) for record in bulk.dropped] == [("G1600", True)]
