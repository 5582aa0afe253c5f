import json
from dataclasses import dataclass

import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import read_zarr

import cellchoir as cc
from cellchoir.exclusions import concat_exclusions
from cellchoir.results.base import TableResult
from cellchoir.results.pseudobulk import Pseudobulk


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Example(TableResult):
    KIND = "example"
    totals: pd.Series
    pairs: pd.DataFrame


@pytest.fixture
def profiles():
    return Pseudobulk(np.arange(1.0, 7.0).reshape(2, 3), uns={"settings": {"seed": 1}, "dropped": concat_exclusions()})


@pytest.fixture
def directory(profiles, tmp_path):
    profiles.save(tmp_path / "out")
    return tmp_path / "out"


def test_a_table_result_saves_each_table_with_its_labels(tmp_path):
    result = Example(totals=pd.Series([2.5], pd.Index(["B"], name="view")), pairs=pd.DataFrame({"a": [1]}, [7]))
    result.save(tmp_path / "out")
    assert (tmp_path / "out" / "totals.tsv").read_text() == "view\ttotals\nB\t2.5\n"
    assert (tmp_path / "out" / "pairs.tsv").read_text() == "a\n1\n"
    pd.testing.assert_series_equal(Example.open(tmp_path / "out").totals, result.totals)


def test_pseudobulk_round_trips_and_remains_an_anndata(profiles, directory, tmp_path):
    np.testing.assert_array_equal(cc.load(directory).X, profiles.X)
    profiles.write_zarr(tmp_path / "profiles.zarr")
    np.testing.assert_array_equal(read_zarr(tmp_path / "profiles.zarr").X, profiles.X)


def test_a_changed_value_in_a_store_fails_the_checksum(directory):
    with h5py.File(directory / "pseudobulk.h5ad") as file:
        offset = file["X"].id.get_offset()
    with (directory / "pseudobulk.h5ad").open("r+b") as file:
        file.seek(offset)
        file.write(bytes(8))
    with pytest.raises(cc.InputError, match=r"incomplete or damaged .*checksum of pseudobulk\.h5ad"):
        cc.load(directory)


def test_an_edited_table_does_not_fail_the_checksum(directory):
    (directory / "dropped.tsv").write_text("edited")
    assert cc.load(directory).shape == (2, 3)


@pytest.mark.parametrize("key", ["kind", "files", "settings", "checksums", "format_version", "versions"])
@pytest.mark.parametrize("replacement", [{}, None, 7.5])
def test_a_damaged_run_record_is_an_input_error(directory, key, replacement):
    record = json.loads((directory / "run.json").read_text())
    del record[key]
    (directory / "run.json").write_text(json.dumps(record | ({} if replacement == {} else {key: replacement})))
    with pytest.raises(cc.InputError, match=r"run\.json|Upgrade"):
        cc.load(directory)
