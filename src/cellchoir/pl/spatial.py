"""Maps of tissue slides, and plots that compare slides."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection
from matplotlib.colors import Normalize, to_rgba
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter
from PIL import Image

from cellchoir.design.columns import get_sample_column, to_categorical
from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.columns import require_column
from cellchoir.io.spatial.spots import MAX_IMAGE_SIZE
from cellchoir.mapping.result import SpatialMapping
from cellchoir.pl import style
from cellchoir.pl.layout import fit_new_figure

UNSCORED = "#DDDDDD"
_MIN_DISC_PIXELS, _MIN_DISC_RESOLUTION = 4.5, 400
# Red and blue come first, because they remain distinct under colour vision deficiency.
_CHANNELS = np.array([[1.0, 0, 0], [0, 0, 1], [0, 1, 0]])


@fit_new_figure
def spatial_map(
    result: SpatialMapping,
    signature: str,
    slide: str | None = None,
    *,
    legend: bool = True,
    image: bool = True,
    resolution: int = 800,
    ax: Axes | None = None,
) -> Axes:
    """Draw a signature's scores on a slide, by default the first. All slides share one colour scale.

    With `image`, the spots lie over the slide's tissue image, if it has one. That image, and the spots of a slide with
    too many to draw one by one, have at most `resolution` pixels a side.
    """
    scale = build_colour_scale(result, signature)
    ax, slide = style.ensure_axes(ax, (5, 4)), _resolve_slide(result, slide)
    scores = result.scores[signature].loc[slide].to_numpy()
    colours = np.where(np.isnan(scores)[:, None], np.nan, scale.to_rgba(scores)[:, :3])
    _draw_spots(result, slide, colours, ax, image=image, resolution=resolution)
    if legend:
        ax.figure.colorbar(scale, ax=ax, label=style.escape_labels([signature])[0], shrink=0.8)
    return ax


def build_colour_scale(result: SpatialMapping, signature: str) -> ScalarMappable:
    """Return the colour scale of a signature, which spans the central 98% of its scores in all slides."""
    limits = _select_scores(result.scores, [signature])[signature].quantile([0.01, 0.99]).fillna(0)
    return ScalarMappable(Normalize(*limits), "viridis")


@fit_new_figure
def spatial_overlay(
    result: SpatialMapping,
    signatures: Sequence[str],
    slide: str | None = None,
    *,
    legend: bool = True,
    image: bool = True,
    resolution: int = 800,
    ax: Axes | None = None,
) -> Axes:
    """Draw up to three signatures on a slide as the red, blue and green of each spot.

    Each is divided by its maximum over all slides. Black is a score of zero or less, and grey a spot with none.
    `image` and `resolution` are as for `spatial_map`.
    """
    signatures = [signatures] if isinstance(signatures, str) else list(signatures)
    if not 1 <= len(signatures) <= len(_CHANNELS):
        raise InputError(f"An overlay has three colours, and {len(signatures)} signatures were given. Give 1 to 3.")
    scores = _select_scores(result.scores, signatures)
    ax, slide = style.ensure_axes(ax, (5, 4.5)), _resolve_slide(result, slide)
    levels = (scores.loc[slide] / scores.max().clip(lower=1e-9).to_numpy()).clip(0, 1).to_numpy(dtype=float)
    rgb = np.nan_to_num(levels) @ _CHANNELS[: len(signatures)]
    rgb[np.isnan(levels).all(axis=1)] = np.nan
    _draw_spots(result, slide, rgb, ax, image=image, resolution=resolution)
    if legend:
        handles = [Patch(color=tuple(channel)) for channel in _CHANNELS[: len(signatures)]]
        labels = style.escape_labels(signatures)
        ax.legend(handles, labels, loc="upper left", bbox_to_anchor=(0, 0), fontsize="small")
    return ax


@fit_new_figure
def active_areas(
    result: SpatialMapping, signatures: Sequence[str] | None = None, *, by: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each slide's relative active area for each signature, in groups of the column `by`."""
    areas = _select_scores(result.relative_areas, result.signatures.index if signatures is None else signatures)
    ax = style.ensure_axes(ax, (7, 1 + 0.3 * areas.shape[1]))
    if by is not None:
        groups = to_categorical(get_sample_column(result.metadata, by, option="by")).astype("str").fillna("unknown")
    else:
        groups = pd.Series(areas.index if len(areas) <= len(style.OKABE_ITO) else "slides", areas.index)
    colour, handles = style.assign_colours(groups), []
    for index, (name, offset) in enumerate(zip(colour, np.linspace(-0.4, 0.4, len(colour) + 2)[1:], strict=False)):
        values = areas[groups == name].to_numpy()
        y = np.broadcast_to(np.arange(values.shape[1]) + offset, values.shape)
        marker = style.MARKERS[index % len(style.MARKERS)]
        handles += ax.plot(values.ravel(), y.ravel(), marker, color=colour[name], markersize=4, alpha=0.7)
    ax.hlines(np.arange(areas.shape[1] - 1) + 0.5, -0.02, 1.02, color=UNSCORED, linewidth=0.5)
    ax.set_yticks(range(areas.shape[1]), style.escape_labels(areas.columns))
    ax.set(xlim=(-0.02, 1.02), ylim=(areas.shape[1] - 0.5, -0.5), xlabel="Active fraction of the scored spots")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    style.add_side_legend(dict(zip(colour, handles, strict=True)), by, ax)
    return ax


@fit_new_figure
def spatial_dependencies(view: pd.DataFrame, *, n_pairs: int = 12, ax: Axes | None = None) -> Axes:
    """Draw the pairs of cell types with the strongest dependencies, in each sample, from one of `spatial_views`."""
    strongest = select_strongest_pairs(view, n_pairs)
    ax = style.ensure_axes(ax, (7, 1.5 + 0.22 * len(strongest)))
    is_named = len(view) <= style.MAX_NAMED_SAMPLES
    style.draw_heatmap(view[strongest].T, ax, label="Correlation", signed=True, name_columns=is_named)
    if not is_named:
        ax.set_xlabel(f"{len(view):,} samples")
    return ax


def select_strongest_pairs(view: pd.DataFrame, count: int = 12) -> pd.Index:
    """Return the `count` columns with the largest mean square."""
    return view.columns[np.argsort(-(view**2).mean().to_numpy(), kind="stable")[:count]]


def _select_scores(table: pd.DataFrame, signatures: Sequence[str]) -> pd.DataFrame:
    for name in signatures:
        require_column(table, name, option="signature", where="The table of scores")
    return table[list(signatures)]


def _resolve_slide(result: SpatialMapping, slide: str | None) -> str:
    if slide is not None and slide not in result.slides.index:
        raise InputError(f"There is no slide {slide!r}. Found: {format_name_list(result.slides.index, 12)}.")
    return str(result.slides.index[0] if slide is None else slide)


def _draw_spots(
    result: SpatialMapping, slide: str, colours: np.ndarray, ax: Axes, *, image: bool, resolution: int
) -> None:
    """Draw spots in (n, 3) `colours`, NaN if unscored, with y running down as in the slide's image."""
    summary, positions = result.slides.loc[slide], result.positions.loc[slide].to_numpy()
    units, has_image = np.array([1, summary.get("aspect", 1)]), image and slide in result.images
    low, high = positions.min(axis=0) - summary["spacing"] / units, positions.max(axis=0) + summary["spacing"] / units
    pixel_size = ((high - low) * units).max() / resolution
    # Discs close the gaps between spots, unless there is an image to show through them.
    has_gaps = has_image and summary["spacing"] > _MIN_DISC_PIXELS * pixel_size
    diameter = summary["spacing"] * (0.8 if has_gaps else 1.15)
    rgba = np.column_stack([colours, np.full(len(colours), 0.8 if has_image else 1)])
    rgba[np.isnan(colours[:, 0])] = to_rgba(UNSCORED, 0 if has_image else 1)
    if has_image:
        pixels = np.ascontiguousarray(result.images[slide])
        _draw_tissue(Image.fromarray(pixels), result.image_transforms[slide], (low, high), resolution, ax)
    # Discs are rasterized at the figure's resolution, so they would ignore a lower one.
    if resolution >= _MIN_DISC_RESOLUTION and len(positions) * _MIN_DISC_PIXELS**2 <= resolution**2:
        width, height = diameter / units
        discs = EllipseCollection(width, height, 0, units="xy", offsets=positions, offset_transform=ax.transData)
        discs.set(facecolor=rgba, linewidth=0, rasterized=True)
        ax.add_collection(discs, autolim=False)
    else:
        from scipy.spatial import KDTree

        column_count, row_count = np.ceil((high - low) * units / pixel_size).astype(int)
        grid = (np.indices((row_count, column_count))[::-1].transpose(1, 2, 0) + 0.5) / (column_count, row_count)
        reach = max(diameter * (0.5 if has_gaps else 0.65), 0.5 * pixel_size)
        nearest = KDTree(positions * units).query((low + grid * (high - low)) * units, distance_upper_bound=reach)[1]
        raster = np.vstack([rgba, np.zeros(4)])[nearest]
        ax.imshow(raster, extent=(low[0], high[0], high[1], low[1]), origin="upper", interpolation="none")
    ax.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]), aspect=units[1])
    # A fixed y and hidden axes spare the layout from measuring ticks.
    ax.set_title(style.escape_label(slide, 21), size="medium", y=1)
    ax.set_axis_off()


def _draw_tissue(
    image: Image.Image, transform: np.ndarray, bounds: tuple[np.ndarray, np.ndarray], resolution: int, ax: Axes
) -> None:
    """Resample the part of `image` between the corners `bounds` into the spots' coordinates."""
    (low, high), inverse = bounds, np.linalg.inv(transform)
    size = np.ceil((high - low) / (high - low).max() * MAX_IMAGE_SIZE).astype(int)
    to_positions = np.vstack([np.column_stack([np.diag((high - low) / size), low]), [0, 0, 1]])
    coefficients = (inverse @ to_positions)[:2].ravel().tolist()
    cropped = image.transform(
        tuple(size.tolist()), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR, fillcolor="white"
    )
    cropped.thumbnail((resolution, resolution))
    ax.imshow(np.asarray(cropped), extent=(low[0], high[0], high[1], low[1]), origin="upper", interpolation="none")
