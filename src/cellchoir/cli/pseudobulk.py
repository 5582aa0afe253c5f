"""`cellchoir pseudobulk`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.runner import Run
from cellchoir.options import select_options


@define_command(flags.SAMPLE, flags.CELL_TYPE, flags.ATLAS, flags.NAME_MAP, flags.SCHEDULER)
def sum_cells(
    run: Run,
    atlas: Annotated[list[Path], Argument(help="An .h5ad, .h5mu, Zarr or Cell Ranger input, or several.")],
    *,
    seed: int,
    **options: Any,
) -> None:
    """Sum raw counts into pseudobulk profiles, by sample and cell type.

    Example: `cellchoir pseudobulk atlas.h5ad --sample sample --cell-type cell_type --out profiles`
    """
    from cellchoir.aggregation.export import convert_to_anndata, write_counts
    from cellchoir.aggregation.pseudobulk import sum_profiles
    from cellchoir.io.single_cell.atlas import AtlasOptions
    from cellchoir.io.tables.mappings import read_name_maps

    # `cc.pseudobulk` would load the whole result, which for a large cohort may not fit in memory.
    maps = read_name_maps(label_map=options.get("label_map"))
    with select_options(AtlasOptions, options).open(atlas) as cells:
        profiles = sum_profiles(cells, sample=options["sample"], cell_type=options["cell_type"], maps=maps)
    settings = dict.fromkeys(flags.ATLAS | flags.NAME_MAP | flags.SCHEDULER) | profiles.settings | options
    with run.open_directory("pseudobulk", settings | {"seed": seed}) as directory:
        result = convert_to_anndata(profiles, load_counts=False)
        result.write_files(directory)
        write_counts(profiles.counts, directory / result.STORE)
    obs = profiles.obs
    run.findings.append(
        f"Summed the raw counts in {settings['counts_source']} of {obs['n_cells'].sum():,} cells into "
        f"{len(obs):,} profiles: {obs['sample'].nunique():,} samples, {obs['cell_type'].nunique()} cell types, "
        f"{result.n_vars:,} genes."
    )
    unlabelled = profiles.dropped.query("kind == 'cells'")
    run.findings += [f"Left out {row.name}: {row.reason}." for row in unlabelled.itertuples()]
