import gzip

import pytest
from pandas.testing import assert_frame_equal

from cellchoir.errors import InputError
from cellchoir.io.tables.bulk import read_bulk
from cellchoir.io.tables.mappings import read_mapping
from cellchoir.io.tables.samples import read_sample_table

METADATA = 'sample,age,group\nS1,50,"ill"\nS2,61,"well"\nS3,47,"ill"\nS4,70,"well"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_cut_before_the_last_field_is_rejected(write_file, counts, encoding, newline):
    text = counts[:40].to_csv(sep="\t", lineterminator=newline).removesuffix(newline)
    assert_frame_equal(read_bulk(write_file(text.encode(encoding))).values, counts[:40].T)
    for end in range(text.rindex(newline) + len(newline) + 1, text.rindex("\t") + 2, 2):
        with pytest.raises(InputError, match="truncated: its last row"):
            read_bulk(write_file(text[:end].encode(encoding)))


@pytest.mark.parametrize("read", [read_sample_table, read_mapping])
@pytest.mark.parametrize("removed_count", [3, 8, 12])
def test_a_cut_small_table_is_rejected(write_file, read, removed_count):
    with pytest.raises(InputError, match="truncated"):
        read(write_file(gzip.compress(METADATA[:-removed_count].encode()), "table.csv.gz"))


@pytest.mark.parametrize("text", [METADATA[:-1], METADATA[:-8] + "\n", METADATA.replace(',"well"', "")[:-1]])
def test_hand_typed_endings_are_accepted(write_file, text):
    assert read_sample_table(write_file(text, "table.csv"))["age"].tolist() == [50, 61, 47, 70]


@pytest.mark.parametrize(
    ("prefix", "suffix"),
    [("#1.2\n50\t3\n", ""), ("!Series_title\tx\n!series_matrix_table_begin\n", ""), ("", "\0" * 9)],
)
def test_a_missing_declared_end_is_rejected(write_file, counts, prefix, suffix):
    with pytest.raises(InputError, match=r"truncated|not a text table"):
        read_bulk(write_file(prefix + counts[:49].to_csv(sep="\t", index_label="Name") + suffix))


def test_a_sample_file_cut_between_rows_is_rejected(write_file, counts):
    paths = [write_file(counts[s][:n].to_csv(index_label="gene"), f"{s}.csv") for s, n in (("S1", 1000), ("S2", 700))]
    with pytest.raises(InputError, match=r"S2\.csv: the file is truncated: it has only the first 700"):
        read_bulk(paths)
