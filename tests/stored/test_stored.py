"""Results that earlier releases wrote must always open. Add a directory for each new format, and never rewrite one."""

from pathlib import Path

import pandas as pd
import pytest

import cellchoir as cc
from cellchoir.io.tables.writer import write_table
from cellchoir.load import _CLASSES

DIRECTORIES = sorted(record.parent for record in Path(__file__).parent.glob("format*/*/run.json"))
KINDS_WITHOUT_REPORT = {"score", "stability", "states", "studies", "tucker"}  # Format 1 could not store them.


@pytest.fixture(params=DIRECTORIES, ids=lambda directory: f"{directory.parent.name}-{directory.name}")
def directory(request):
    return request.param


@pytest.mark.parametrize(
    "examples", sorted({directory.parent for directory in DIRECTORIES}), ids=lambda path: path.name
)
def test_each_format_has_an_example_of_every_kind(examples):
    assert {path.name for path in examples.iterdir()} == set(_CLASSES) - (
        KINDS_WITHOUT_REPORT if examples.name == "format1" else set()
    )


def test_a_stored_result_opens_and_agrees_with_its_tables(directory, tmp_path):
    result = cc.load(directory)
    tables = {"dropped": result.uns["dropped"]} if directory.name == "pseudobulk" else result.tables()
    for stored in directory.glob("*.tsv"):
        write_table(tables[stored.stem], tmp_path / stored.name)
        old, new = (pd.read_csv(path, sep="\t") for path in (stored, tmp_path / stored.name))
        pd.testing.assert_frame_equal(new[old.columns], old)


def test_a_stored_result_shows_and_converts(directory, tmp_path):
    result = cc.load(directory)
    if directory.name == "pseudobulk":
        assert result.X.sum() > result.obs["n_cells"].sum() > 0
        return
    if directory.name in KINDS_WITHOUT_REPORT:
        assert "<table" in result._repr_html_()
        return
    cc.write_report(result, tmp_path / "report.html")
    assert "<li>" in result._repr_html_()
    if hasattr(result, "to_mudata"):
        main = getattr(result, result.MATRIX)
        pd.testing.assert_frame_equal(result.to_anndata().to_df(), main, check_names=False)
        assert result.to_mudata().n_obs == len(main)


def test_a_stored_result_can_be_saved_in_the_current_format(directory, tmp_path):
    result = cc.load(directory)
    result.save(tmp_path / "copy")
    copy = cc.load(tmp_path / "copy")
    if directory.name == "pseudobulk":
        pd.testing.assert_frame_equal(copy.to_df(), result.to_df())
        return
    assert copy.findings() == result.findings()
    for name, table in result.tables().items():
        pd.testing.assert_frame_equal(copy.tables()[name], table)
