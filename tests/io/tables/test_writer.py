import io

import numpy as np
import pandas as pd

from cellchoir.io.tables import writer


def test_the_output_equals_that_of_pandas(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_BLOCK_BYTES", 100)
    table = pd.DataFrame(
        {
            "text": ["a\tb", 'say "x"', None, "φ\nz", "NA"],
            "object": [1, True, None, "x", 2.5],
            "category": pd.Categorical([3, None, 1, 3, 1]),
            "float": [1 / 3, np.nan, np.inf, 1e-20, 2.0],
            "int": [1, 2, 2**62, -4, 5],
            "Int64": pd.array([1, None, 3, 4, 5], "Int64"),
            "bool": [True, False, True, True, False],
            "date": pd.to_datetime(["2020-01-01", None, *["2021-02-03"] * 3]),
        }
    )
    writer.write_table(table, tmp_path / "table.tsv")
    expected = table.to_csv(sep="\t", index=False, float_format="%.9g", lineterminator="\n")
    assert (tmp_path / "table.tsv").read_text(encoding="utf-8") == expected


def test_floats_are_formatted_as_python_formats_them():
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, np.inf, -np.inf, 5e-324, np.finfo(float).max, 999999999.7, 0.00009999999999, 99.9999999996]
    values = np.concatenate(
        [
            special,
            10.0 ** np.arange(-323, 309),
            rng.normal(size=20_000) * 10.0 ** rng.integers(-320, 300, 20_000),
            rng.normal(size=20_000) * 10.0 ** rng.integers(-6, 11, 20_000),
            rng.integers(0, 2000, 20_000) * 10.0 ** rng.integers(-8, 9, 20_000),
        ]
    )
    writer.write_table(pd.DataFrame({"x": values}), file := io.BytesIO())
    assert file.getvalue().decode().split() == ["x", *(f"{value:.9g}" for value in values)]


def test_tables_without_rows_or_columns():
    for table, expected in ((pd.DataFrame({"a": [1.0], "b": "x"})[:0], b"a\tb\n"), (pd.DataFrame(index=[1]), b"\n")):
        writer.write_table(table, file := io.BytesIO())
        assert file.getvalue() == expected
