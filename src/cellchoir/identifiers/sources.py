"""Names for input sources, such as the files of samples, studies or slides."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any

from cellchoir.errors import InputError

# What aligners, quantifiers and Cell Ranger append to a sample's name, then the file extension.
_FILE_SUFFIX = re.compile(
    r"([._-]?(Aligned.*|ReadsPerGene.*|^quant|^abundance|^genes|gene_abund(ances?)?|(filtered_|raw_)feature_bc_matrix|matrix)"
    r"|[._](genes|isoforms|counts?|htseq|sorted))*"
    r"(\.(bam|sam|cram|txt|tsv|csv|tab|sf|gct|fpkm_tracking|results|xlsx?|h5ad|h5mu|h5|zarr|mtx))?(\.gz)?$"
)


def derive_names_from_paths(paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Name each file by its stem or, if the stems are not unique, by the part of its path that differs.

    Examples
    --------
    >>> derive_names_from_paths(["S1_counts.txt", "S2/quant.sf", "GSM3_matrix.mtx.gz"])
    ['S1', 'S2', 'GSM3']
    >>> derive_names_from_paths(["runs/A/outs/matrix.h5", "runs/B/outs/matrix.h5"])
    ['A', 'B']
    """
    components = [split_path(path) for path in paths]
    if len({parts[-1] for parts in components}) == len(paths):
        return [parts[-1] for parts in components]
    parents = [parts[-2] for parts in components if len(parts) > 1]
    start, end = (_count_common_prefix([parts[::step] for parts in components]) for step in (1, -1))
    differences = ["/".join(parts[start : len(parts) - end]) for parts in components]
    candidates = (names for names in (parents, differences) if all(names) and len(set(names)) == len(paths))
    return next(candidates, list(map(str, paths)))


def split_path(path: str | os.PathLike[str]) -> list[str]:
    """Return the components of the absolute path, without the file's suffixes. A generic file name is omitted."""
    parsed = PureWindowsPath(Path(path).absolute())  # Splits at both kinds of slash: a header may hold Windows paths.
    stem = _FILE_SUFFIX.sub("", parsed.name, count=1)
    return [*parsed.parent.parts, stem] if stem else list(parsed.parent.parts)


def name_sources(sources: Any, role: str) -> dict[str, Any]:
    """Name one source, a list or a mapping of them: by key, by path, or else as `role` and a number.

    Examples
    --------
    >>> list(name_sources(["data/left.tsv", "data/right.h5ad"], "study"))
    ['left', 'right']
    """
    if isinstance(sources, Mapping):
        named = {str(name): source for name, source in sources.items()}
    else:
        listed = ensure_list(sources)
        paths = [Path(source).resolve() for source in listed if isinstance(source, str | os.PathLike)]
        if len(set(paths)) < len(paths):
            raise InputError(f"{max(paths, key=paths.count)} is given twice. Name each {role} once.")
        labels = [describe_source(source, f"{role}{number}") for number, source in enumerate(listed, 1)]
        named = dict(zip(derive_names_from_paths(labels), listed, strict=True))
    if not named:
        raise InputError(f"No {role} was given. Name at least one.")
    return named


def ensure_list(source: Any) -> list[Any]:
    """Wrap one source in a list, or convert a sequence of sources to one."""
    return list(source) if isinstance(source, Sequence) and not isinstance(source, str) else [source]


def describe_source(source: object, default: str) -> str:
    """Name a source in messages: by its path, or else by `default`."""
    return str(source) if isinstance(source, str | os.PathLike) else default


def _count_common_prefix(lists: Sequence[list[str]]) -> int:
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))
