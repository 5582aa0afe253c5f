"""Tables in the forms that R 4.2 writes with write.csv, after read.csv."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cellchoir.errors import InputError
from cellchoir.io.tables.bulk import read_bulk
from cellchoir.io.tables.mappings import read_mapping
from cellchoir.io.tables.samples import read_sample_table


def test_special_numbers_keep_a_column_numeric(write_file):
    text = '"","ratio","n","group"\n"a",Inf,1e+05,"Inf"\n"b",-Inf,-2147483648,"Ctrl"\n"c",2.5,.,NA\n'
    table = read_sample_table(write_file(text))
    np.testing.assert_array_equal(table[["ratio", "n"]], [[np.inf, 1e5], [-np.inf, np.nan], [2.5, np.nan]])
    assert table["group"].dropna().tolist() == ["Inf", "Ctrl"]


def test_altered_names_identify_the_sample_column(write_file):
    path = write_file('"","X","tube","group"\n"1",1,"0-A","a"\n"2",2,"1-A","b"\n')
    assert read_sample_table(path, known=["X0.A", "X1.A"]).index.tolist() == ["0-A", "1-A"]


def test_row_numbers_are_not_mistaken_for_numeric_sample_names(write_file):
    with pytest.raises(InputError, match="both the row numbers and column 'mouse' match"):
        read_sample_table(write_file('"","mouse","group"\n"1",3,"a"\n"2",1,"b"\n"3",2,"b"\n'), known=["X1", "X2", "X3"])
    path = write_file('"","mouse","group"\n"1",3,"a"\n"2",9,"b"\n"3",2,"b"\n')
    assert read_sample_table(path, known=["2", "3", "9"]).index.tolist() == ["3", "9", "2"]


def test_row_numbers_before_a_mapping_are_skipped(write_file):
    assert read_mapping(write_file('"","a","b"\n"1","CD19+","B"\n"2","CD3+","T"\n')) == {"CD19+": "B", "CD3+": "T"}


@pytest.mark.parametrize("name", ["X", "...1", "V1", "Unnamed: 0"])
def test_row_names_of_an_earlier_export_are_genes_or_ignored(write_file, counts, name):
    assert_frame_equal(read_bulk(write_file(counts.reset_index(names=name).to_csv())).values, counts.T)
    numbered = counts.reset_index(names="gene").reset_index(names=name)
    assert_frame_equal(read_bulk(write_file(numbered[::2].to_csv(index=False))).values, counts[::2].T)
    assert_frame_equal(read_bulk(write_file(numbered[::2].to_csv())).values, counts[::2].T)


def test_a_frame_with_a_column_of_names(counts):
    assert_frame_equal(read_bulk(counts.reset_index(names="gene")).values, counts.T)
    assert_frame_equal(read_bulk(counts.T.assign(group=pd.Categorical(list("aab")))).values, counts.T)
