import h5py
import numpy as np
import pandas as pd
import pytest

from cellchoir.results.store import read_store, write_store

LABELS = ["T/NK", "Mφ", "=1+1", "", "NA"]
MIXED = pd.DataFrame(
    {
        "text": [*LABELS[:4], None],
        "a/b": np.float32([0.1, np.nan, np.inf, -0.0, 1e-40]),
        "big": [2**62 + 1, 0, 1, 2, 3],
        "flag": [True, False, True, True, False],
        "category": pd.Categorical(["b", "a", None, "a", "b"], ["b", "unused", "a"], ordered=True),
        "levels": pd.Categorical([3, 1, 1, None, 3]),
        "Int64": pd.array([1, None, 2**60 + 1, 4, 5], dtype="Int64"),
        "Float64": pd.array([0.1, None, 1 / 3, 4, 5], dtype="Float64"),
        "boolean": pd.array([True, None, False, True, True], dtype="boolean"),
        "string": pd.array(["001", None, "c", "d", "e"], dtype="string"),
        "date": pd.to_datetime(["2020-01-01 10:30", None, *["2021-02-03 00:00"] * 3]),
        "nothing": pd.array([None] * 5, dtype="str"),
    },
    pd.Index(LABELS, name="_index"),
)


@pytest.fixture
def round_trip(tmp_path):
    def write_and_read(value):
        with h5py.File(tmp_path / "store.h5", "w") as file:
            write_store(file, value)
            return read_store(file)

    return write_and_read


@pytest.mark.parametrize(
    "frame",
    [
        MIXED,
        MIXED[:0],
        MIXED[[]],
        MIXED.set_index(["text", "big"]),
        MIXED.set_index("category"),
        pd.DataFrame(),
        pd.DataFrame(np.eye(5) / 3, pd.Index(LABELS, name="x"), pd.MultiIndex.from_arrays([LABELS, range(5)])),
        pd.DataFrame([[1, "a"]], columns=["same", "same"]),
    ],
)
def test_frames_round_trip_exactly(round_trip, frame):
    pd.testing.assert_frame_equal(round_trip(frame), frame, check_exact=True)


def test_series_arrays_and_mappings_round_trip(round_trip):
    pd.testing.assert_series_equal(round_trip(MIXED["a/b"]), MIXED["a/b"])
    for array in (np.arange(6).reshape(2, 3), np.empty((0, 2)), np.array(LABELS)):
        np.testing.assert_array_equal(round_trip(array), array, strict=True)
    pd.testing.assert_frame_equal(round_trip({"T/NK": {"": MIXED}})["T/NK"][""], MIXED)
    for value in (None, True, {}, {1: "one"}, {"a/b": [1, 2.5, None], "c": {"d": np.int64(3)}}):
        assert round_trip(value) == value


def test_columns_of_objects_keep_their_meaning(round_trip):
    frame = round_trip(pd.DataFrame({"flag": [True, None], "band": pd.cut([1, 5], [0, 2, 9]), "any": [1, "a"]}))
    assert frame.iloc[0].tolist() == [True, "(0, 2]", "1"]
