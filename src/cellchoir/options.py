"""Options that several public functions share: their descriptions, and their collection into typed groups."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# The docstrings of the API and the help of the command line both use these.
DESCRIPTIONS = {
    "atlas": "Raw counts of cells or pseudobulk profiles: .h5ad, .h5mu, Zarr or Cell Ranger input, or several.",
    "sample": "Column of obs that names each cell's sample.",
    "cell_type": "Column of obs that names each cell's type.",
    "layer": "Location of the raw counts: a layer, X or raw. Detected if not set.",
    "labels": "Table with a row per cell, its barcode first, and columns to add to obs.",
    "gene_map": "Two columns that translate gene identifiers.",
    "label_map": "Two columns that translate cell-type labels.",
    "scheduler": "Dask scheduler whose workers sum the cells.",
    "transcripts": "Table from transcript to gene, for Salmon or kallisto output.",
    "gene_lengths": "Table of gene lengths, for read counts that are proportional to length.",
    "metadata": "Table of further sample columns, with a row per sample and its name first.",
    "covariate": "Sample column to test against.",
    "donor": "Column of donors, whose samples are repeated measures, or 'none'. Detected if not set.",
    "adjust": "Sample column that the tests adjust for.",
    "formula": "Fixed effects in Wilkinson notation, such as 'condition * day + age'. Each term is tested.",
    "reference_level": "Baseline level of a column's contrasts.",
    "ordinal": "A column's levels in increasing order, for a trend test.",
    "categorical": "Column of integer codes to test as groups.",
    "survival": "Time and event columns, for Cox regression.",
    "ligand_receptor": "Table with the columns ligand and receptor, for cell-cell communication. _ joins subunits.",
    "ligand_receptor_view": "Add the ligand-receptor scores of each sample as a view.",
    "min_loading": "Smallest absolute loading of a signature gene.",
    "min_genes": "Minimum number of a signature's genes that the data must have.",
    "seed": "Seed of the random number generator.",
}
_PARAMETERS = "Parameters\n----------\n"
_NEXT_SECTION = re.compile(r"\n\n(?=\w[\w ]*\n-{3,}\n)|\Z")


def select_options[Group: DataclassInstance](group: type[Group], keywords: Mapping[str, Any]) -> Group:
    """Build the dataclass `group` from the `keywords` that are named like its fields.

    A public function passes its `locals()`, so its signature stays flat and no option is forwarded by hand.
    """
    return group(**{field.name: keywords[field.name] for field in fields(group) if field.name in keywords})


def document_parameters[Function: Callable[..., Any]](function: Function) -> Function:
    """Add the shared description of each parameter that the NumPy docstring of `function` does not list."""
    text = inspect.cleandoc(function.__doc__ or "")
    head, _, tail = text.partition(_PARAMETERS)
    if not tail:
        head, tail = _split_section(text)
        head += "\n\n"
    own, tail = _split_section(tail)
    documented = {name for line in own.splitlines() if not line.startswith(" ") for name in line.split(", ")}
    code = function.__code__  # `inspect.signature` would evaluate the deferred annotations.
    names = [name for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if name not in documented]
    shared = [f"{name}\n    {DESCRIPTIONS[name]}" for name in names if name in DESCRIPTIONS]
    function.__doc__ = head + _PARAMETERS + "\n".join(filter(None, [own, *shared])) + tail
    return function


def _split_section(text: str) -> tuple[str, str]:
    end = next(_NEXT_SECTION.finditer(text)).start()
    return text[:end], text[end:]
