"""Views of how cell types are arranged in each sample's tissue."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cellchoir.errors import InputError
from cellchoir.io.spatial.slides import Slide, SlideOptions, SlideSources, read_slides
from cellchoir.options import select_options
from cellchoir.stats.neighbours import MIN_SPOTS, compute_spatial_dependencies, estimate_aspect

SAME_SPOT, NEIGHBOURS, NEIGHBOURHOOD = RANGES = "same_spot", "neighbours", "neighbourhood"


def spatial_views(
    slides: SlideSources,
    *,
    proportions: str = "proportions",
    sample: str | None = None,
    coordinates: str = "spatial",
    radius: float = 5,
) -> dict[str, pd.DataFrame]:
    """Measure in each sample how cell types depend on each other, at three ranges.

    Parameters
    ----------
    slides
        AnnData objects, .h5ad files or Zarr stores: one, a list, or a dict by name. Their counts are not read.
    proportions, coordinates
        The keys in `obsm` of a DataFrame of spots x cell types, and of the spots' x and y.
    sample
        The column of `obs` that names each spot's sample, as the atlas does. By default `sample` or `library_id`, or
        else each source is one sample. A sample's slides are averaged.
    radius
        The radius of the wider neighbourhood, in distances between neighbouring spots.

    Returns
    -------
    Three tables of samples x pairs, for `build_views(view=...)`. `same_spot` correlates two types' proportions,
    as `A & B`. In `neighbours` and `neighbourhood`, `A -> B` is the correlation of A around a spot with B in it, given
    A at the nearer ranges. A value is missing where a type is absent or constant, or a slide has under 20 spots.

    Examples
    --------
    >>> import cellchoir as cc
    >>> data = cc.simulate.simulate_slides(n_slides=2, n_genes=100)
    >>> spatial_views(data.slides)["neighbours"].loc["S002"].idxmax()
    'B -> T'
    """
    check_radius(radius)
    files = read_slides(slides, select_options(SlideOptions, locals()))
    views = build_dependency_views([slide for file in files for slide in file.slides], radius)
    if not views:
        raise InputError(
            f"No slide has {MIN_SPOTS} spots and two cell types that vary among them. Check obsm[{proportions!r}]."
        )
    return views


def check_radius(radius: float) -> None:
    """Reject a `radius` that includes only adjacent spots, or a whole slide."""
    if not 2 <= radius <= 30:
        raise InputError(f"radius is {radius:g}. It counts spots, not pixels or micrometres: give 2 to 30.")


def compute_layout(slide: Slide) -> tuple[np.ndarray, float]:
    """Return the slide's positions with one unit on both axes, and the factor that this applies to y."""
    rows = slide.obs.get("array_row")
    aspect = estimate_aspect(slide.positions, None if rows is None else pd.to_numeric(rows, errors="coerce").to_numpy())
    return slide.positions * [1, aspect], aspect


def build_dependency_views(slides: Sequence[Slide], radius: float) -> dict[str, pd.DataFrame]:
    """Return `spatial_views`' tables for the slides that have proportions, without the views that would be empty."""
    rows: dict[str, list[pd.Series]] = {name: [] for name in RANGES}
    for slide in slides:
        if slide.proportions is None:
            continue
        proportions = slide.proportions.dropna(axis="columns", how="all").sort_index(axis="columns")
        is_complete = proportions.sum(axis="columns", skipna=False).to_numpy() > 0
        if is_complete.sum() < MIN_SPOTS:
            correlations = np.full((len(RANGES), proportions.shape[1], proportions.shape[1]), np.nan)
        else:
            correlations = compute_spatial_dependencies(
                proportions.to_numpy(dtype=float)[is_complete], compute_layout(slide)[0][is_complete], radius
            )
        for name, matrix in zip(RANGES, correlations, strict=True):
            is_pair = ~np.eye(len(matrix), dtype=bool)
            a, b = np.nonzero(np.triu(is_pair) if name == SAME_SPOT else is_pair)
            pairs = proportions.columns[a] + (" & " if name == SAME_SPOT else " -> ") + proportions.columns[b]
            rows[name].append(pd.Series(matrix[a, b], pairs, name=slide.sample))
    views = {name: pd.DataFrame(series).dropna(axis="columns", how="all") for name, series in rows.items()}
    views = {name: view for name, view in views.items() if view.size}
    return {name: view.groupby(level=0, sort=False).mean().rename_axis("sample") for name, view in views.items()}
