import pandas as pd
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app


def test_the_command_writes_a_directory_that_loads(cohorts, tmp_path):
    model, atlas, out = (tmp_path / name for name in ("model", "new.h5ad", "out"))
    cohorts.model.save(model)
    cohorts.new.write_h5ad(atlas)
    run = CliRunner().invoke(app, ["project", str(model), str(atlas), "--classify", "condition", "--out", str(out)])
    assert run.exit_code == 0, run.output
    assert "AUROC" in run.output
    assert list(pd.read_table(out / "scores.tsv")) == ["sample", "Factor1", "Factor2", "Factor3"]
    assert list(pd.read_table(out / "predictions.tsv")) == ["sample", "predicted", "disease", "healthy"]
    assert "Classification" in (out / "report.html").read_text()

    loaded, fresh = cc.load(out), cc.project(cohorts.model, atlas, classify="condition")
    assert loaded.findings() == fresh.findings()
    for name, table in fresh.tables().items():
        assert_frame_equal(loaded.tables()[name], table)

    run = CliRunner().invoke(app, ["project", str(out), str(atlas), "--out", str(tmp_path / "again")])
    assert run.exit_code == 2
    assert "cellchoir programs" in run.output
