import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cellchoir.errors import InputError
from cellchoir.io.tables.bulk import read_bulk
from cellchoir.io.tables.samples import read_gene_lengths

# In each format, the column that holds `x` itself is the one to read.
SINGLE_SAMPLE_FORMATS = {
    "{}.tab": lambda genes, x: (
        {"Gene ID": genes, "Gene Name": genes, "Reference": 1, "Strand": "+", "Start": 1}
        | {"End": 900, "Coverage": 2 * x, "FPKM": x / 3, "TPM": x}
    ),
    "{}/genes.fpkm_tracking": lambda genes, x: (
        {"tracking_id": genes, "class_code": "-", "nearest_ref_id": "-", "locus": "chr1:1-9", "length": "-"}
        | {"coverage": "-", "FPKM": x, "FPKM_conf_lo": x / 2, "FPKM_conf_hi": 2 * x, "FPKM_status": "OK"}
    ),
    "{}.tsv": lambda genes, x: {"gene": genes, "RPKM": x / 7, "Read Count": x, "log2TPM": np.log2(x + 1), "z": x / 2},
    "{}.genes.results": lambda genes, x: {"gene": genes, "raw_count": x, "scaled_estimate": x / x.sum()},
}


@pytest.mark.parametrize("name", SINGLE_SAMPLE_FORMATS)
def test_several_measures_are_one_sample(write_file, counts, name):
    tables = {sample: pd.DataFrame(SINGLE_SAMPLE_FORMATS[name](counts.index, x)) for sample, x in counts.items()}
    paths = [write_file(table.to_csv(sep="\t", index=False), name.format(sample)) for sample, table in tables.items()]
    assert_frame_equal(read_bulk(paths).values, counts.T)
    assert_frame_equal(read_bulk(paths[0]).values, counts.T[:1])
    np.testing.assert_array_equal(read_bulk(tables["S1"].replace("-", np.nan)).values, counts.T[:1])


@pytest.mark.parametrize(
    ("selected", "others"),
    [
        ("{}_count", ["{}_TPM", "{}_FPKM"]),
        ("FPKM.{}", ["cov.{}"]),
        ("{}_FPKM", ["{}_conf_lo", "{}_conf_hi"]),
        ("{}", ["{}_fpkm"]),
        ("{} (read count)", ["{} (TPM)"]),
        ("{}.AVG_Signal", ["{}.Detection Pval"]),
        ("{}", ["Detection Pval"]),
    ],
)
def test_one_measure_is_selected_for_all_samples(write_file, counts, selected, others):
    parts = [(counts / 7).rename(columns=pattern.format) for pattern in others]
    table = pd.concat([*parts, counts.rename(columns=selected.format)], axis="columns")
    bulk = read_bulk(write_file(table.to_csv(sep="\t", index_label="gene")))
    assert_frame_equal(bulk.values, counts.T)
    assert {record.name for record in bulk.dropped} == {column for part in parts for column in part}


@pytest.mark.parametrize(
    "samples",
    [["cov_1", "cov_2", "ctrl_1"], ["SD", "HFD", "COV"], ["A_TPM", "B_TPM", "C_TPM"], ["TPM", "TPM.1", "TPM.2"]],
)
def test_sample_names_that_resemble_measures_are_kept(write_file, counts, samples):
    path = write_file(counts.set_axis(samples, axis="columns").to_csv(index_label="gene"))
    assert read_bulk(path).values.index.tolist() == samples


@pytest.mark.parametrize("header", ["count,TPM,count,TPM", "count,TPM,count.1,TPM.1"])
def test_repeated_measures_without_sample_names_are_rejected(write_file, header):
    with pytest.raises(InputError, match="several columns are called 'count'"):
        read_bulk(write_file(f"gene,{header}\nA,1,2,3,4\nB,5,6,7,8\n"))


@pytest.mark.parametrize("columns", [["gene", "sample", "count"], ["sample", "TPM", "gene", "count"]])
def test_a_long_table_is_pivoted(write_file, counts, columns):
    table = counts.melt(ignore_index=False, var_name="sample", value_name="count").reset_index(names="gene")
    assert_frame_equal(read_bulk(write_file(table.assign(TPM=0.5)[columns].to_csv(index=False))).values, counts.T)


@pytest.mark.parametrize(
    ("reverse_counts", "expected", "is_mixed"),
    [([78, 83, 95], [78, 83, 95], False), ([2, 4, 22], [98, 96, 78], False), ([50, 97, 96], [101] * 3, True)],
)
def test_star_files_share_one_strand(write_file, caplog, reverse_counts, expected, is_mixed):
    summary = "N_unmapped\t9\t9\t9\nN_noFeature\t3\t900\t4\n"
    paths = [write_file(f"{summary}G1\t101\t{100 - n}\t{n}\n", f"S{n}_ReadsPerGene.out.tab") for n in reverse_counts]
    assert read_bulk(paths).values["G1"].tolist() == expected
    assert ("differ in strandedness" in caplog.text) == is_mixed


def test_exon_rows_give_the_union_length_and_count_once(write_file):
    rng = np.random.default_rng(0)
    starts = rng.integers(1, 2000, 60)
    exons = pd.DataFrame({"Geneid": rng.choice(list("ABCD"), 60), "Chr": "1", "Start": starts})
    exons = exons.assign(End=starts + rng.integers(0, 300, 60), Strand="+")
    exons = exons.assign(**{"Length": exons["End"] - starts + 1, "S1.bam": rng.integers(0, 50, 60)})
    path = write_file(pd.concat([exons, exons[:5]]).to_csv(sep="\t", index=False))
    bases = {
        gene: len({base for row in rows.itertuples() for base in range(row.Start, row.End + 1)})
        for gene, rows in exons.groupby("Geneid")
    }
    bulk = read_bulk(path)
    assert bulk.genes["length"].to_dict() == pytest.approx(bases)
    assert read_gene_lengths(path).to_dict() == bases
    assert bulk.values.loc["S1"].to_dict() == exons.groupby("Geneid")["S1.bam"].sum().to_dict()


@pytest.mark.parametrize(
    ("count_template", "other_template", "sample_template"),
    [
        ("raw.{}", "norm.{}", "{}"),
        ("{}", "{}_normalized", "{}"),
        ("{}_raw", "{}_vst", "{}"),
        ("{} (GE) - Total counts", "{} (GE) - RPKM", "{} (GE)"),
    ],
)
def test_counts_are_selected_from_a_differential_expression_export(
    tmp_path, count_template, other_template, sample_template
):
    counts = pd.DataFrame({"S1": [5, 80, 300], "S2": [9, 60, 410]}, ["TP53", "ACTB", "CD4"])
    parts = [(counts / 1.3).rename(columns=other_template.format), counts.rename(columns=count_template.format)]
    pd.concat(parts, axis=1).assign(stat=[-2.5, 0.3, 1.1]).to_csv(tmp_path / "table.csv", index_label="gene")
    values = read_bulk(tmp_path / "table.csv").values
    assert values.index.tolist() == [sample_template.format(name) for name in counts]
    np.testing.assert_array_equal(values, counts.T)


@pytest.mark.parametrize("samples", [["norm", "tumor"], ["P1_norm", "P1_tumor", "P2_norm", "P2_tumor"]])
def test_samples_of_normal_tissue_are_not_measures(tmp_path, samples):
    pd.DataFrame(100, ["TP53", "ACTB", "CD4"], samples).to_csv(tmp_path / "table.csv", index_label="gene")
    assert read_bulk(tmp_path / "table.csv").values.index.tolist() == samples
