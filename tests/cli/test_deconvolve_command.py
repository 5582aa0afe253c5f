import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app

LABELS = ["T/NK", "Mφ", "<b>", "001", "sample", "_$x$"]


@pytest.fixture
def data(tmp_path):
    data = cc.simulate.simulate_mixtures(content=dict.fromkeys(LABELS, 1), n_genes=500, n_cells=40, n_samples=3)
    data.reference.write_h5ad(tmp_path / "atlas.h5ad")
    return data


def run_command(directory, bulk, *flags):
    bulk.T.to_csv(directory / "bulk.tsv", sep="\t", index_label="gene")
    arguments = ["deconvolve", directory / "atlas.h5ad", directory / "bulk.tsv", "--cell-type", "cell_type"]
    arguments += flags
    return CliRunner().invoke(app, [*map(str, arguments), "--out", str(directory / "out")])


def test_writes_tables_and_a_report_under_awkward_labels(data, tmp_path):
    outcome = run_command(tmp_path, data.bulk.set_axis(["007", "<i>", "a/b"]), "--content", "equal")
    assert outcome.exit_code == 0, outcome.output
    assert "Estimated 6 cell types in 3 samples" in outcome.output
    out = tmp_path / "out"
    np.testing.assert_allclose(cc.load(out).cell_fractions[LABELS], data.cell_fractions, atol=0.06)
    assert (out / "cell_fractions.tsv").read_text().splitlines()[1].startswith("007\t")
    intervals = pd.read_csv(out / "intervals.tsv", sep="\t", dtype=str)
    assert intervals.columns.tolist() == ["sample", "cell_type", "lower", "upper"]
    assert set(intervals["cell_type"]) == set(LABELS)
    assert "equal" in (out / "diagnostics.tsv").read_text()
    report = (out / "report.html").read_text()
    assert "&lt;b&gt;" in report
    assert "<i>" not in report


def test_log_values_exit_2(data, tmp_path):
    outcome = run_command(tmp_path, np.log1p(data.bulk))
    assert outcome.exit_code == 2
    assert "looks like log values" in outcome.output
    assert not (tmp_path / "out").exists()


def test_writes_no_cell_fractions_if_nothing_informs_content(data, tmp_path):
    data.reference.X = np.random.default_rng(0).multinomial(1000, data.profiles.loc[data.reference.obs["cell_type"]])
    data.reference.write_h5ad(tmp_path / "atlas.h5ad")
    outcome = run_command(tmp_path, data.bulk)
    assert "--content equal" in " ".join(outcome.output.split())
    assert not (tmp_path / "out" / "cell_fractions.tsv").exists()
    assert "Share of cells" not in (tmp_path / "out" / "report.html").read_text()
    result = cc.load(tmp_path / "out")
    assert result.cell_fractions is None
    np.testing.assert_allclose(result.to_anndata().X, result.rna_fractions)


def test_takes_a_signature_table_and_known_fractions(data, tmp_path):
    (1e6 * data.profiles.T).to_csv(tmp_path / "signature.txt", sep="\t", index_label="NAME")
    data.bulk.T.to_csv(tmp_path / "bulk.csv")
    data.cell_fractions[:1].to_csv(tmp_path / "known.csv")
    files = [tmp_path / "signature.txt", tmp_path / "bulk.csv", "--known-fractions", tmp_path / "known.csv"]
    outcome = CliRunner().invoke(app, ["deconvolve", *map(str, files), "--out", str(tmp_path / "out")])
    assert outcome.exit_code == 0, outcome.output
    np.testing.assert_allclose(cc.load(tmp_path / "out").cell_fractions[LABELS], data.cell_fractions, atol=0.03)
