import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cellchoir.errors import InputError
from cellchoir.io.tables.mappings import read_mapping
from cellchoir.io.tables.samples import read_gene_lengths, read_sample_table

CLEAN = "sample,group,share\n001,heart failure,0.125\nNA,healthy,0.5\nS3,healthy,\n"
TABLE = pd.DataFrame(
    {"group": ["heart failure", "healthy", "healthy"], "share": [0.125, 0.5, np.nan]}, ["001", "NA", "S3"]
)
VARIANTS = {
    "clean": CLEAN,
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "percentages": CLEAN.replace("0.125", "12.5%").replace("0.5", "50 %"),
    "title": "Cohort 2\n\n" + CLEAN,
    "details": "Name:,heart\nDate:,today,noon\n" + CLEAN,
    "comments": "# Exported: Monday, noon\n" + CLEAN,
    "groups above the header": "Details,Values,\n" + CLEAN,
    "units": CLEAN.replace("share\n", "share\n,,%\n"),
    "spaces": CLEAN.replace(",", " , "),
    "empty rows and columns": "".join(f",{line},,\n,,,,,\n" for line in CLEAN.splitlines()),
    "R's short header": "group,share\n001,heart failure,0.125\nNA,healthy,0.5\nS3,healthy,NA\n",
    "row numbers": ",sample,group,share\n1,001,heart failure,0.125\n2,NA,healthy,0.5\n3,S3,healthy,NA\n",
    "names last": "group,share,Sample ID\nheart failure,0.125,001\nhealthy,0.5,NA\nhealthy,#N/A,S3\n",
    "total": CLEAN + "Total,,0.625\n",
}


@pytest.fixture
def write_file(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return tmp_path / "table.csv"

    return write


@pytest.mark.parametrize("known", [None, TABLE.index])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_equals_the_clean_table(write_file, variant, known):
    assert_frame_equal(read_sample_table(write_file(VARIANTS[variant]), known=known), TABLE, check_names=False)


@pytest.mark.parametrize(
    "text",
    [
        ",001,NA,S3\ngroup,heart failure,healthy,healthy\nshare,0.125,0.5,\n",
        "group,tube,share\nheart failure,001,0.125\nhealthy,NA,0.5\nhealthy,S3,\n",
    ],
)
def test_known_names_show_where_the_samples_are(write_file, text):
    assert_frame_equal(read_sample_table(write_file(text), known=TABLE.index), TABLE, check_names=False)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (",group\ndonor,a\npatient,b\n", ["donor", "patient"]),
        ("donor,sample,group\nD1,S1,a\nD1,S2,b\n", ["S1", "S2"]),
        ("sample,score\n1,2\n7,3\n8,1\n", ["1", "7", "8"]),
    ],
)
def test_names_are_not_confused_with_their_neighbours(write_file, text, names):
    assert list(read_sample_table(write_file(text), known=["1", "2", "3"]).index) == names


def test_codes_and_signs_stay_text(write_file):
    table = read_sample_table(write_file("sample,donor,ER,drug\nS1,007,+,None\nS2,7,-,NA\n"))
    assert table.fillna("missing").to_numpy().tolist() == [["007", "+", "None"], ["7", "-", "missing"]]


def test_only_the_formula_escape_is_undone(write_file):
    table = read_sample_table(write_file("sample\t'@x\n'=1+1\t'-a\n'tis\t''+b\n"))
    assert table.to_dict() == {"@x": {"=1+1": "-a", "'tis": "''+b"}}


def test_mixed_columns_and_spelling_variants_log_warnings(write_file, caplog):
    table = read_sample_table(write_file("sample,age,group\nA,1,ill\nB,2,Ill\nC,3,well\nD,>89,well\n"))
    assert "'age' is read as text because of '>89'" in caplog.text
    assert "'Ill' is read as 'ill'" in caplog.text
    assert table["group"].tolist() == ["ill", "ill", "well", "well"]


def test_frames_keep_their_types_and_stay_untouched():
    frame = pd.DataFrame({"stage": pd.Categorical([1, 2]), "n": [3, 4], "share": ["10%", "20%"]}, [7, 8])
    before = frame.copy()
    assert_frame_equal(read_sample_table(frame), frame.assign(share=[0.1, 0.2]).set_axis(["7", "8"]))
    assert_frame_equal(frame, before)
    assert_frame_equal(read_sample_table(TABLE.reset_index(names="sample")), TABLE, check_names=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S1,ill\nS2,well\n", "first row .* holds a sample"),
        ("sample,group\nS1,ill\nS1,well\n", "'S1' appears more than once"),
        ("sample,age,age\nS1,1,2\n", "'age' appears more than once"),
        ("sample,group\nS1,ill\n,well\n", "'well' has no name"),
        ("sample,group\n", "no data"),
        ("B,T\n0.3,0.7\n", "first column, 'B', is numbers"),
        ('sample,note\nS1,"5 inch\nS2,x\n', "quoted field at line 2"),
    ],
)
def test_refusals(write_file, text, message):
    with pytest.raises(InputError, match=f"table.csv: .*{message}"):
        read_sample_table(write_file(text), known=["S1", "S2"])


@pytest.mark.parametrize(
    "header", ["", "from,to\n", "reference_type,truth_type\n", "Title\nGene stable ID,Gene name\n"]
)
def test_mappings_with_and_without_a_header(write_file, header):
    expected = {"alveolar type 2": "epithelial cell", "NA": "001"}
    assert read_mapping(write_file(header + "alveolar type 2,epithelial cell\nNA,001\nunused,\n")) == expected


def test_a_header_states_the_direction_of_a_mapping(write_file):
    assert read_mapping(write_file("to,from\nT,CD4\N{NO-BREAK SPACE}T\nT,CD8 T\n")) == {"CD4 T": "T", "CD8 T": "T"}


def test_mappings_in_memory():
    series = pd.Series({"TP53": 7157.0, "X": np.nan})
    for source in (series, series.to_dict(), series.to_frame(), series.reset_index()):
        assert read_mapping(source) == {"TP53": "7157"}


def test_a_mapping_must_not_contradict_itself(write_file):
    with pytest.raises(InputError, match="maps 'a' to both 'b' and 'c'"):
        read_mapping(write_file("a,b\na,c\n"))


@pytest.mark.parametrize(
    "text",
    ["gene,bp\nA,900\nB,1500\n", "A,900\nB,1500\n", "Geneid,Start,Length\nA,1,800\nB,5,1500\nA,9,1000\nC,2,NA\n"],
)
def test_gene_lengths(write_file, text):
    lengths = read_gene_lengths(write_file(text))
    assert lengths.to_dict() == read_gene_lengths(lengths).to_dict() == {"A": 900, "B": 1500}


@pytest.mark.parametrize(
    ("text", "message"), [("gene,length\nA,0\n", "length of 'A' is '0'"), ("gene,a,b\nA,1,2\n", "no column 'length'")]
)
def test_wrong_gene_lengths(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_gene_lengths(write_file(text))


@pytest.mark.parametrize(
    "text", ["S0,ill\nS1,well\n", "ann,ill\nbob,ill\n", "ann,0.2,0.8\nbob,0.3,0.7\n", "s1,3\nB,4\n"]
)
def test_a_data_row_is_not_read_as_the_header(write_file, text):
    with pytest.raises(InputError, match="holds a sample"):
        read_sample_table(write_file(text), known=["S1"])


def test_cluster_numbers_are_column_names(write_file):
    assert read_sample_table(write_file("mix,0,1\nA,0,1\nB,0.5,0.5\n")).columns.tolist() == ["0", "1"]


def test_rows_of_units_and_totals_are_recorded_or_logged(write_file, caplog):
    path, dropped = write_file(VARIANTS["units"] + "Total,,0.625\n"), []
    read_sample_table(path, dropped=dropped)
    assert ([record.name for record in dropped], caplog.text) == (["%", "Total"], "")
    read_sample_table(path)
    assert "excluded the row 'Total'" in caplog.text
