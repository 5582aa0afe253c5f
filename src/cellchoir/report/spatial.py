"""The report of `cellchoir map-spatial`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from cellchoir.design.columns import is_numeric
from cellchoir.design.significance import select_significant
from cellchoir.mapping.result import SpatialMapping
from cellchoir.pl import spatial as plots
from cellchoir.pl.style import escape_labels
from cellchoir.report.bulk import describe_test_methods, list_tested_columns, render_tests
from cellchoir.report.parts import Page, RenderedFigure, Section, Table, render_axes, render_figure, render_table
from cellchoir.views.spatial import NEIGHBOURHOOD, NEIGHBOURS, SAME_SPOT

_MAX_AREAS, _MAX_MAPS, _MAX_OVERLAYS, _MAX_SLIDES = 30, 4, 2, 4
_PIXELS_PER_ROW = 70_000  # Bounds the size of the page, whatever the number of spots.
_MAX_DOWNLOAD_SPOTS = 2000
_RANGES = {
    SAME_SPOT: "Same spot: the correlation of two types' proportions. These sum to one, which biases it downwards.",
    NEIGHBOURS: "Neighbours: A -> B is the correlation of A in the adjacent spots with B, given A in the spot itself.",
    NEIGHBOURHOOD: "Wider neighbourhood: the same for the spots beyond those, given both nearer ranges.",
}


def build_page(result: SpatialMapping) -> Page:
    """Show the active areas and their tests, maps of the leading signatures, and the spatial views."""
    columns = list_tested_columns(result.tests, result.metadata)
    by = next((name for name in columns if not is_numeric(result.metadata[name])), None)
    leading = _rank_signatures(result)
    sections = [_build_areas_section(result, leading, by)]
    if len(leading):
        sections.append(_build_maps_section(result, leading))
    if result.views:
        sections.append(Section("Spatial views", [_draw_view(name, view) for name, view in result.views.items()]))
    sections.append(Section("Slides", [render_table(result.slides.reset_index(), "Depth and gene overlap by slide.")]))
    return Page("Programs in tissue", sections, _describe_methods(result))


def _describe_methods(result: SpatialMapping) -> str:
    settings, is_count_model = result.settings, "min_depth" in result.settings  # Format 1 lacks that setting.
    if settings["scale_genes"] and is_count_model:
        score = (
            "A score is a spot's counts of the signature's genes, weighted by loading over standard deviation, as a "
            "z-score against their expectation given its depth and composition. Spots with under "
            f"{settings['min_depth']:g} counts were pooled with their nearest scored neighbours."
        )
    else:
        score = (
            f"Counts were scaled to 10,000 per spot and {'standardized' if settings['scale_genes'] else 'logged'}"
            ". A score is their mean, weighted by loading, as a z-score against all permutations of the detected genes."
        )
    deconvolution = ", as deconvolved from the reference" + " with a Poisson mixture model" * is_count_model
    return (
        f"Programs were mapped to slides after Ramirez Flores et al. (2023). {score} A cell type's signatures were "
        f"scored where it has a proportion of at least {settings['min_proportion']:g}"
        f"{deconvolution * settings['reference']}, and count as active above {settings['min_score']:g}. "
        + "For the tests, counts were downsampled to the lowest median depth of the slides. "
        * ("downsampled_area" in result.areas)
        + describe_test_methods(result.tests, "Relative areas, with slides as the replicates,")
    )


def _rank_signatures(result: SpatialMapping) -> pd.Index:
    """Order the scored signatures by their significant tests, and then by their scores' total scatter."""
    scatter = pd.Series({name: column.var(ddof=0) * column.count() for name, column in result.scores.items()})
    significant = select_significant(result.tests)
    order = pd.DataFrame({"p": significant.groupby("signature")["p_value"].min(), "scatter": -scatter.dropna()})
    return order.sort_values(["p", "scatter"]).index


def _build_areas_section(result: SpatialMapping, leading: pd.Index, by: str | None) -> Section:
    shown = [name for name in result.signatures.index if name in leading[:_MAX_AREAS]]
    parts: list[RenderedFigure | Table] = []
    if shown:
        caption = (
            f"By slide, the fraction of a cell type's spots that score above {result.settings['min_score']:g}."
            + f" These are the leading {len(shown)} signatures." * (len(shown) < len(leading))
        )
        size = 9, 0.9 + max(0.24 * len(shown), 0.2 * min(len(result.slides), 8))
        draw = partial(plots.active_areas, result, shown, by=by)
        parts.append(render_axes(draw, caption, size=size, data=result.relative_areas[shown]))
    parts += render_tests(result.tests, result.design_tables)
    return Section("Active areas", [*parts, render_table(result.areas, "Areas", collapsed=True)])


def _build_maps_section(result: SpatialMapping, leading: pd.Index) -> Section:
    # Of many slides, those that span the range of the leading signature.
    ranked = result.relative_areas[leading[0]].dropna().sort_values(kind="stable").index
    slides = result.slides.index
    if len(slides) > _MAX_SLIDES:
        slides = ranked[np.unique(np.linspace(0, len(ranked) - 1, _MAX_SLIDES).round().astype(int))]
    parts: list[RenderedFigure | str] = [
        "Grey or undrawn spots have no counts, or too low a proportion of the cell type. All slides share a colour "
        "scale. scores.h5ad has every spot's scores."
        + f" These {len(slides)} slides span the active areas of {leading[0]}."
        * (len(slides) < len(result.slides))
    ]
    parts += [_draw_map_row(result, [name], slides, image=name == leading[0]) for name in leading[:_MAX_MAPS]]
    pairs = result.signatures.loc[leading].groupby(["factor", "cell_type"], sort=False)
    overlays = [list(rows.sort_values("direction", ascending=False).index) for _, rows in pairs if len(rows) > 1]
    overlays = overlays[:_MAX_OVERLAYS] or [list(leading[:3])] * (len(leading) > 1)
    return Section("Maps", parts + [_draw_map_row(result, names, slides, image=False) for names in overlays])


def _draw_map_row(
    result: SpatialMapping, signatures: Sequence[str], slides: pd.Index, *, image: bool
) -> RenderedFigure:
    """Draw one signature, or an overlay of several, on each slide."""
    resolution = int(np.sqrt(_PIXELS_PER_ROW / len(slides)))

    def draw(figure: Figure) -> None:
        axes = figure.subplots(1, len(slides), squeeze=False)[0]
        for ax, slide in zip(axes, slides, strict=True):
            if len(signatures) == 1:
                plots.spatial_map(result, signatures[0], slide, legend=False, image=image, resolution=resolution, ax=ax)
            else:
                plots.spatial_overlay(
                    result, signatures, slide, legend=False, image=image, resolution=resolution, ax=ax
                )
        if len(signatures) == 1:
            figure.colorbar(plots.build_colour_scale(result, signatures[0]), ax=list(axes), label="Score", shrink=0.8)
            figure.suptitle(escape_labels(signatures, 45)[0], weight="bold", size=9)

    channels = ", ".join(map("{} is {}".format, ("red", "blue", "green"), signatures, strict=False))
    overlay = f"Overlay: {channels}. Each is relative to its maximum in all slides, and black is zero or less."
    width = min(9.5, 1.5 + 3.2 * len(slides))
    caption = overlay if len(signatures) > 1 else f"Scores of {signatures[0]}."
    is_small = result.slides.loc[slides, "n_spots"].sum() <= _MAX_DOWNLOAD_SPOTS
    data = result.positions.assign(**result.scores[list(signatures)]).loc[slides] if is_small else None
    return render_figure(draw, caption, size=(width, 0.7 + min(3, (width - 1) / len(slides))), data=data)


def _draw_view(name: str, view: pd.DataFrame) -> RenderedFigure:
    size = min(9.5, 5.5 + 0.25 * len(view)), 1.8 + 0.2 * min(view.shape[1], 12)
    caption = f"{_RANGES[name]} These are the strongest pairs; view_{name}.tsv has all."
    return render_axes(
        partial(plots.spatial_dependencies, view), caption, size=size, data=view[plots.select_strongest_pairs(view)]
    )
