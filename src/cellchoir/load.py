"""Open a result directory as its result class."""

import os
from pkgutil import resolve_name
from typing import Any

from cellchoir.errors import InputError

# By the `kind` in run.json. The classes are imported on demand, so that opening one result loads one pipeline.
_CLASSES = {
    "pseudobulk": "results.pseudobulk:Pseudobulk",
    "programs": "programs.result:ProgramModel",
    "projection": "projection.result:Projection",
    "bulk": "mapping.result:BulkMapping",
    "spatial": "mapping.result:SpatialMapping",
    "weights": "weights.result:CellWeights",
    "comparison": "weights.comparison.result:WeightComparison",
    "deconvolution": "deconvolution.result:Deconvolution",
    "benchmark": "deconvolution.benchmark.result:Benchmark",
    "score": "deconvolution.scoring:FractionScore",
    "stability": "programs.stability:Stability",
    "states": "programs.states:CellStates",
    "studies": "programs.by_study:StudyComparison",
    "tucker": "programs.tucker:Tucker",
}


def load(folder: str | os.PathLike[str]) -> Any:
    """Open a directory that a command or a result's `save` wrote.

    Returns
    -------
    The result as it was saved; for `cellchoir pseudobulk`, the AnnData of profiles.

    Raises
    ------
    InputError
        If the directory is not a result, is damaged, or has a newer format.
    """
    from cellchoir.results.run_record import read_run_record

    kind = read_run_record(folder).kind
    if kind not in _CLASSES:
        raise InputError(f"{folder} holds a {kind!r}, which is not one result. Open a table or directory in it.")
    return resolve_name(f"cellchoir.{_CLASSES[kind]}").open(folder)
