import numpy as np
import pandas as pd
import pytest

from cellchoir import InputError
from cellchoir.identifiers.maps import NameMaps
from cellchoir.io.tables.fractions import read_complete_fractions, read_known_fractions

TYPES, SAMPLES = pd.Index(["001", "T/NK"]), pd.Index(["a", "b"])


def read_fractions(source, tmp_path=None, **options):
    if isinstance(source, str):
        (tmp_path / "known.tsv").write_text(source.replace(" ", "\t"))
        source = tmp_path / "known.tsv"
    return read_complete_fractions(source, TYPES, SAMPLES, **options)


@pytest.mark.parametrize(
    "source",
    [
        "sample T/NK 001\nb 0.8 0.2\na 0.8 0.2\n",
        "sample T/NK 001\nb 80 20\na 80 20\n",
        "sample T/NK 001\nall 80% 20%\n",
        "type a b\nT/NK 0.8 0.8\n001 0.2 0.2\n",
        "cell_type fraction\nT/NK 0.8\n001 0.2\n",
        {"T/NK": 80, "001": 20},
        pd.Series({"t/nk": 0.8, "001": 0.2}),
        pd.DataFrame({"T/NK": [0.8], "001": [0.2]}),
    ],
)
def test_layouts(source, tmp_path):
    fractions, dropped = read_fractions(source, tmp_path)
    np.testing.assert_allclose(fractions.loc[["a", "b"], ["001", "T/NK"]], [[0.2, 0.8]] * 2)
    assert not dropped


def test_a_single_row_needs_no_name(tmp_path):
    (tmp_path / "known.csv").write_text("B,T\n0.2,0.8\n")
    fractions, _ = read_complete_fractions(tmp_path / "known.csv", pd.Index(["B", "T"]), SAMPLES)
    np.testing.assert_allclose(fractions, [[0.2, 0.8]] * 2)


def test_a_row_named_after_a_sample_is_that_sample_alone():
    fractions, dropped = read_fractions(pd.DataFrame({"T/NK": [0.8], "001": [0.2]}, index=["b"]))
    assert fractions.index.tolist() == ["b"]
    assert [(record.name, record.reason) for record in dropped] == [("a", "has no known fractions")]


def test_types_that_the_reference_lacks_are_recorded_and_the_rest_rescaled():
    fractions, dropped = read_fractions({"001": 0.15, "T/NK": 0.6, "mast": 0.25})
    np.testing.assert_allclose(fractions.loc["a"], [0.2, 0.8])
    assert [(record.kind, record.name) for record in dropped] == [("cell type", "mast")]


def test_label_map_merges_types():
    fractions, _ = read_fractions(
        {"001": 0.2, "T": 0.5, "NK": 0.3}, maps=NameMaps.from_labels({"T": "T/NK", "NK": "T/NK"})
    )
    np.testing.assert_allclose(fractions.loc["a"], [0.2, 0.8])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"001": 0.1, "T/NK": 0.6, "mast": 0.3}, r"30% of the cells .* lacks 'mast'.* has '001', 'T/NK'"),
        ({"001": 0.1, "T/NK": 0.4}, "adds up to 50%"),
        ({"001": 0.2, "T cells": 0.8}, r"no fraction is given for the reference's 'T/NK'. The table has 'T cells'"),
        ({"001": 0.8, "T/NK": 0.8}, "adds up to 1.6, not to 1 or 100"),
        ({"001": -0.1, "T/NK": 1.1}, "'001' in 'a' is -0.1"),
        ({"001": np.nan, "T/NK": 1}, "is missing"),
        ({"001": "few", "T/NK": 1}, "Give numbers only"),
        (pd.DataFrame({"001": 0.2, "T/NK": 0.8}, index=["x", "y"]), r"\('x', 'y'\) and the bulk \('a', 'b'\) share no"),
    ],
)
def test_errors(source, message):
    with pytest.raises(InputError, match=message):
        read_fractions(source)


def test_totals_are_recorded_and_not_counted(tmp_path):
    fractions, dropped = read_fractions("sample T/NK 001 Total\na 80 20 100\nb 80 20 100\nSum 160 40 200\n", tmp_path)
    np.testing.assert_allclose(fractions, [[0.2, 0.8]] * 2)
    assert [record[:2] for record in dropped] == [("row", "Sum"), ("column", "Total")]


def test_coarser_finer_and_missing_labels_in_one_table():
    cell_types = pd.Index(["B", "CD4", "CD8", "NK", "mono"])
    table = pd.DataFrame(
        {"T": [40, 20], "classical": [10, 5], "patrolling": [10, 5], "B": [20, 10], "mast": 1}, SAMPLES
    )
    maps = NameMaps.from_labels({"CD4": "T", "CD8": "T", "classical": "mono", "patrolling": "mono"})
    known = read_known_fractions(table, cell_types, SAMPLES, maps=maps)
    assert known.classes == {"B": "B", "CD4": "T", "CD8": "T", "mono": "mono"}
    np.testing.assert_array_equal(known.get_membership(cell_types), [[1, 0, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 0, 1]])
    np.testing.assert_allclose(known.compute_shares(), [[0.2, 0.4, 0.2], [0.1, 0.2, 0.1]])
    np.testing.assert_allclose(known.normalize_rows(), [[0.25, 0.5, 0.25]] * 2)
    assert list(known.unmatched) == ["mast"]
    with pytest.raises(InputError, match="no fraction is given for the reference's 'CD4', 'CD8', 'NK'"):
        read_complete_fractions(table, cell_types, SAMPLES, maps=maps)


def test_a_negative_value_is_not_hidden_by_summing_labels():
    with pytest.raises(InputError, match=r"is -0\.1"):
        read_fractions({"001": 0.2, "T": 0.9, "NK": -0.1}, maps=NameMaps.from_labels({"T": "T/NK", "NK": "T/NK"}))
