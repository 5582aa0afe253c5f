import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app

COLUMNS = ["--sample", "sample", "--cell-type", "cell_type"]


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    atlas = cc.simulate.simulate_atlas(n_samples=16, n_genes=500, states=True, n_cells=80).atlas
    atlas.obs["cell_type"] = atlas.obs["cell_type"].cat.rename_categories({"B": "<b>$5_$", "Fibroblast": "001"})
    atlas.obs["barcode"], atlas.obs["pair"] = atlas.obs_names, atlas.obs["sample"] == "S001"
    path = tmp_path_factory.mktemp("atlas") / "atlas.h5ad"
    atlas.write_h5ad(path)
    atlas.X = atlas.X.log1p()
    atlas.write_h5ad(path.with_name("logged.h5ad"))
    path.with_name("cut.h5ad").write_bytes(path.read_bytes()[:100_000])
    return path


def test_every_analysis_runs_and_writes_its_tables(atlas, tmp_path):
    (tmp_path / "sets.gmt").write_text("first\tna\t" + "\t".join(f"G{n:05}" for n in range(1, 60)) + "\n")
    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(16, 2)), [f"S{n:03}" for n in range(1, 17)], ["bmi", "crp"]
    )
    table.to_csv(tmp_path / "clinic.csv", sep=";", decimal=",")
    result = run_cli(
        *("programs", atlas, *COLUMNS, "--covariate", "condition", "--covariate", "bmi", "--adjust", "age"),
        *("--batch", "batch", "--metadata", tmp_path / "clinic.csv", "--view", f"clinic={tmp_path / 'clinic.csv'}"),
        *("--composition", "--gene-sets", tmp_path / "sets.gmt", "--state", "state", "--stability", 4),
        *("--differential", "--tucker", "--out", out := tmp_path / "model"),
    )
    assert result.exit_code == 0, result.output
    assert "condition disease" in result.stdout
    model = cc.load(out)
    factors = list(model.scores.columns)
    for name, columns in {
        "scores": ["sample", *factors],
        "loadings": ["view", "feature", *factors],
        "variance": ["view", *factors, "total"],
        "associations": ["factor", "covariate", "test", "n", "statistic", "effect", "p_value", "p_adjusted"],
        "enrichment": ["factor", "view", "gene_set", "score", "p_value", "p_adjusted"],
        "signatures": ["source", "target", "weight"],
        "dropped": ["kind", "name", "view", "reason"],
    }.items():
        assert list(pd.read_table(out / f"{name}.tsv").columns[: len(columns)]) == columns
    np.testing.assert_allclose(pd.read_table(out / "scores.tsv", index_col=0), model.scores, atol=1e-7)
    assert set(model.views) == {"001", "<b>$5_$", "Mφ", "T/NK", "clinic", "composition"}
    record = json.loads((out / "run.json").read_bytes())
    assert record["settings"]["counts_source"] == "X"
    assert record["inputs"][0] == {"name": "atlas.h5ad", "bytes": atlas.stat().st_size}
    html = (out / "report.html").read_text(encoding="utf-8")
    for title in ("Gene sets", "Differential expression", "Cell states", "Tucker decomposition", "What was dropped"):
        assert f"<h2>{title}</h2>" in html
    assert "<b>$5_$" not in html
    assert not re.search(r'(src|href)="(?!data:|#)', html)


def test_data_without_a_program_succeeds_and_says_so(tmp_path):
    atlas = cc.simulate.simulate_atlas(n_programs=0, n_genes=400).atlas
    atlas.obs["half"] = np.where(np.arange(atlas.n_obs) % 2, "a", "b")
    atlas.write_h5ad(tmp_path / "noise.h5ad")
    (tmp_path / "sets.gmt").write_text("first\tna\t" + "\t".join(atlas.var_names[:60]) + "\n")
    result = run_cli(
        *(
            "programs",
            tmp_path / "noise.h5ad",
            *COLUMNS,
            "--covariate",
            "condition",
            "--gene-sets",
            tmp_path / "sets.gmt",
        ),
        *("--state", "half", "--stability", 4, "--differential", "--tucker", "--quiet", "--out", tmp_path / "model"),
    )
    assert (result.exit_code, result.output) == (0, "")
    assert cc.load(tmp_path / "model").scores.shape == (24, 0)
    assert "No factor stands out from noise" in (tmp_path / "model" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("atlas", ["--sample", "Sample"], "Did you mean 'sample'"),
        ("atlas", ["--sample", "pair"], "only 2 samples"),
        ("atlas", ["--sample", "barcode"], "as a barcode does"),
        ("atlas", ["--covariate", "state"], "varies within a sample"),
        ("atlas", ["--covariate", "condition", "--batch", "condition"], "confounded"),
        ("atlas", ["--factors", "many"], "whole number"),
        ("atlas", ["--factors", "40"], "allow 1 to 15"),
        ("atlas", ["--view", "table.tsv"], "NAME=TABLE"),
        ("atlas", ["--differential"], "Name a covariate"),
        ("logged", [], "not whole numbers"),
        ("cut", [], "truncated"),
        ("absent", [], "absent.h5ad"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_no_output(atlas, tmp_path, name, arguments, message):
    result = run_cli("programs", atlas.with_stem(name), *COLUMNS, *arguments, "--out", tmp_path / "model")
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(result.output.splitlines()) == 1
    assert not any(tmp_path.iterdir())


def test_the_demo_runs_both_pipelines(tmp_path):
    result = run_cli("demo", "--out", out := tmp_path / "demo")
    assert result.exit_code == 0, result.output
    assert cc.load(out).scores.shape == (24, 3)
    truth = pd.read_table(out / "inputs" / "true_fractions.tsv", index_col=0)
    assert (cc.load(out / "deconvolution").cell_fractions - truth).abs().max(axis=None, skipna=False) < 0.08


@pytest.mark.parametrize("name", ["kang2018_ifnb/cells_16samples", "kuppe2022_mi_toy/pseudobulk"])
def test_one_factor_separates_the_conditions_of_real_data(public_data, tmp_path, name):
    path = public_data / "atlas" / f"{name}.h5ad"
    result = run_cli(
        "programs", path, *COLUMNS, "--min-cells", 10, "--covariate", "condition", "--out", tmp_path / "model"
    )
    assert result.exit_code == 0, result.output
    model = cc.load(tmp_path / "model")
    best = model.analyses["associations"].nsmallest(1, "p_value").squeeze()
    scores, condition = model.scores[best["factor"]], model.samples["condition"]
    assert scores[condition == best["high_in"]].min() > scores[condition == best["low_in"]].max()
    assert best["p_adjusted"] < 0.001
    assert f"{best['factor']} is higher with condition" in result.stdout
    assert "Samples with the same donor" in result.stdout


def test_the_stimulation_factor_is_an_interferon_response(public_data):
    model = cc.find_programs(
        public_data / "atlas" / "kang2018_ifnb" / "cells_16samples.h5ad",
        sample="sample",
        cell_type="cell_type",
        covariate="condition",
        min_cells=10,
        gene_sets=public_data / "atlas" / "gene_sets" / "h.all.v7.0.symbols.gmt",
        differential=True,
    )
    top = model.analyses["enrichment"].query("factor == 'Factor1'").groupby("view").head(1)
    assert len(top) == len(model.views) > 4
    assert top["gene_set"].str.contains("INTERFERON").all()
    assert set(top["high_in"]) == {"condition: stim"}
    assert model.analyses["differential_agreement"].query("factor == 'Factor1'")["correlation"].abs().min() > 0.9


def test_a_seed_too_large_for_the_libraries_is_refused(atlas, tmp_path):
    result = run_cli("programs", atlas, *COLUMNS, "--tucker", "--seed", 2**32, "--out", tmp_path / "model")
    assert result.exit_code == 2
    assert "--seed" in result.output


def test_the_summary_names_outlying_samples(planted_model):
    sample = planted_model.scores.index[3]
    assert f"did not shape the loadings: {sample!r}" in replace(planted_model, outliers=[sample]).findings()[0]


def test_without_an_association_the_summary_describes_the_largest_factors(planted_profiles):
    model = cc.find_programs(planted_profiles, sample="sample", cell_type="cell_type", n_factors=2)
    lines = model.findings()
    assert lines[1].startswith("No covariate was tested")
    assert [line.split()[0] for line in lines if "explains most variance" in line] == ["Factor1", "Factor2"]
