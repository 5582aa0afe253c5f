"""`cellchoir demo`."""

from dataclasses import replace
from pathlib import Path

import cellchoir as cc
from cellchoir import progress
from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.runner import Run

_CONTENT = {"Cardiomyocyte": 6.0, "Fibroblast": 2.0, "Mφ": 3.0, "T/NK": 1.0}
_N_KNOWN, _MODEL_LINE_COUNT = 4, 4
_OUT = {"out": replace(flags.OUTPUT["out"], default=Path("demo-results"))}


@define_command(_OUT)
def run_demo(run: Run, *, seed: int) -> None:
    """Run both pipelines on simulated data, and keep the inputs as examples of the formats.

    Example: `cellchoir demo --out demo-results`
    """
    from cellchoir.io.tables.writer import write_table
    from cellchoir.results.run_record import write_run_record

    with progress.track_step("Simulating data"):
        atlas = cc.simulate.simulate_atlas(seed=seed).atlas
        mixtures = cc.simulate.simulate_mixtures(content=_CONTENT, equal_depth=True, platform_spread=0.3, seed=seed)
    # Samples of known composition calibrate the weights, and only the others are deconvolved.
    known_bulk, bulk = mixtures.bulk[:_N_KNOWN], mixtures.bulk[_N_KNOWN:]
    known, truth = mixtures.cell_fractions[:_N_KNOWN], mixtures.cell_fractions[_N_KNOWN:]

    model = cc.find_programs(atlas, sample="sample", cell_type="cell_type", covariate=["condition", "age"], seed=seed)
    weights = cc.cell_weights(mixtures.reference, known_bulk, known, cell_type="cell_type", seed=seed)
    fractions = cc.deconvolve(mixtures.reference, bulk, cell_type="cell_type", weights=weights, seed=seed)

    with run.open_directory(model.KIND, model.settings) as directory:
        run.findings += run.write_result(model, directory)[:_MODEL_LINE_COUNT]
        for result in (weights, fractions):
            (directory / result.KIND).mkdir()
            run.findings += run.write_result(result, directory / result.KIND)[:1]
            write_run_record(directory / result.KIND, kind=result.KIND, settings=result.settings)
        (inputs := directory / "inputs").mkdir()
        atlas.write_h5ad(inputs / "atlas.h5ad", compression="gzip")
        mixtures.reference.write_h5ad(inputs / "reference.h5ad", compression="gzip")
        for name, table in {"known_bulk": known_bulk, "bulk": bulk}.items():
            write_table(table.T.reset_index(names="gene"), inputs / f"{name}.tsv")
        for name, table in {"known_fractions": known, "true_fractions": truth}.items():
            write_table(table.reset_index(names="sample"), inputs / f"{name}.tsv")
    reports = ", ".join(str(run.out / name / "report.html") for name in ("", weights.KIND, fractions.KIND))
    run.findings.append(f"Open the reports for the rest: {reports}")
