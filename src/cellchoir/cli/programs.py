"""`cellchoir programs`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument

import cellchoir as cc
from cellchoir.cli import flags
from cellchoir.cli.command import define_command
from cellchoir.cli.flags import Flag, group_flags
from cellchoir.cli.runner import Run


def _parse_factor_count(value: str) -> int | str:
    if not value.isdecimal() and value.casefold() != "auto":
        raise cc.InputError(f"--factors is {value!r}. Give a whole number, or 'auto'.")
    return int(value) if value.isdecimal() else "auto"


_STUDIES = group_flags(
    "Study design",
    study=Flag(str, "COL", "Column of studies. 'file' makes each file a study; 'none' joins them."),
    batch=Flag(str, "COL", "Column of a batch effect to remove."),
    regress_out=Flag(list[str], "COL", "Numeric or categorical column whose effect is removed before the fit."),
)
_VIEWS = group_flags(
    "Views and factors",
    n_factors=Flag(str, "N|auto", "Number of factors.", default="auto", name="--factors", parse=_parse_factor_count),
    weighting=Flag(
        Literal["counts", "none"],
        "counts|none",
        "Precision weights from counts and cell numbers, or MOFA's unweighted likelihood.",
        default="counts",
    ),
    sparse_loadings=Flag(bool, help="Give the loadings a spike-and-slab prior.", default=False),
    signature_fdr=Flag(float, "FDR", "Select signature genes at this false discovery rate, not by their loadings."),
    min_cells=Flag(int, "N", "Minimum number of cells in a profile: 2, or 25 with --weighting none or --min-count."),
    min_count=Flag(
        float, "N", "Count threshold of the gene filter. Follows library size if not set; 100 is the paper's."
    ),
    min_samples=Flag(int, "N", "Minimum number of samples in a view.", default=4),
    variable_genes=Flag(
        Literal["scran", "pagoda", "all"],
        "scran|pagoda|all",
        "Method that selects highly variable genes.",
        default="scran",
    ),
    remove_background=Flag(
        bool, help="Remove from each view the genes that ambient RNA could account for.", default=True
    ),
    composition=Flag(bool, help="Add cell-type composition as a view.", default=False),
    view=Flag(list[str], "NAME=TABLE", "Add a samples x features table as a view.", parse=flags.parse_view_tables),
)
_FILTERS = group_flags(
    "Filters",
    exclude_genes=Flag(list[str], "FILE|REGEX", "Genes to leave out: a file of names, or a regular expression."),
    exclude_cell_type=Flag(list[str], "NAME", "Cell type to leave out."),
    subset=Flag(list[str], "COL=VALUE", "Keep only the samples with this value."),
)
_ANALYSES = group_flags(
    "Further analyses",
    gene_sets=Flag(list[Path], "FILE", "Gene sets for enrichment: a GMT file or weighted table."),
    ligand_receptor=Flag(Path, "TABLE"),
    ligand_receptor_view=Flag(bool, default=False),
    state=Flag(str, "COL", "Column of cell states within the types."),
    stability=Flag(int, "N", "Number of refits on random halves of the donors.", default=0),
    differential=Flag(bool, help="Test differential expression in each cell type.", default=False),
    tucker=Flag(bool, help="Compare with a Tucker decomposition.", default=False),
)


@define_command(
    flags.SAMPLE,
    flags.CELL_TYPE,
    flags.ATLAS,
    flags.NAME_MAP,
    flags.SCHEDULER,
    flags.DESIGN,
    flags.ADJUST,
    _STUDIES,
    _FILTERS,
    _VIEWS,
    _ANALYSES,
)
def find_programs(
    run: Run,
    atlas: Annotated[list[Path], Argument(help="An atlas of raw counts, or one for each study.")],
    **options: Any,
) -> None:
    """Find multicellular programs, and test them against covariates.

    Example: `cellchoir programs atlas.h5ad --sample sample --cell-type cell_type --covariate condition --out model`
    """
    run.save(cc.find_programs(atlas, **options))
