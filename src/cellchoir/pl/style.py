"""Colours, labels and axes that all plots share."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import FigureBase
from matplotlib.font_manager import FontProperties
from numpy.typing import ArrayLike

from cellchoir.design.columns import is_numeric

OKABE_ITO = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#000000")
MARKERS = "osD^vP<X>*"
GREY = "#B0B0B0"
MAX_LEGEND_LEVELS, MAX_NAMED_SAMPLES = 40, 50
_LEGEND_ROWS, _MAX_TICK_LINES = 20, 4


def ensure_axes(ax: Axes | None, size: tuple[float, float]) -> Axes:
    """Return `ax`, or new axes on a pyplot figure of `size` inches."""
    return ensure_figure(None, size).subplots() if ax is None else ax


def ensure_figure(figure: FigureBase | None, size: tuple[float, float]) -> FigureBase:
    """Return `figure`, or a new pyplot figure of `size` inches."""
    if figure is not None:
        return figure
    import matplotlib.pyplot as plt  # Reports draw without pyplot, which is slow to import and keeps figures alive.

    return plt.figure(figsize=size, layout="constrained")


def format_significance(p_value: float) -> str:
    """Mark a p-value under 0.05, 0.01 or 0.001 with one, two or three stars."""
    return "*" * sum(p_value < level for level in (0.05, 0.01, 0.001))


def escape_label(label: object, width: int = 40) -> str:
    r"""Make a user's label safe to draw: dollar signs do not start mathematics, and a long name is truncated.

    Names often differ at their ends, so the middle is removed.

    Examples
    --------
    >>> print(escape_label("$5_$"), escape_label("CD4-positive memory T cell 2", 13))
    \$5_\$ CD4-po…cell 2
    """
    return _truncate_middle(str(label), width).replace("$", r"\$")


def escape_labels(labels: Iterable[object], width: int = 40) -> list[str]:
    """Apply `escape_label` at the least width, from `width` up, that keeps different labels distinct.

    Each part of a joined name, such as "Factor1:T cell:negative", is truncated by itself.

    Examples
    --------
    >>> escape_labels(["memory CD4-positive T cell", "memory CD8-positive T cell"], 13)
    ['memory CD4…ive T cell', 'memory CD8…ive T cell']
    """
    parts = [re.split("(:| -> | → | & | ÷ | vs )", str(label)) for label in labels]
    names = {part for own in parts for part in own}
    while len({_truncate_middle(name, width) for name in names}) < len(names):
        width += 2
    return ["".join(escape_label(part, width) for part in own) for own in parts]


def wrap_label(label: object, width: int = 24) -> str:
    """Apply `escape_label` to a title, which is wrapped at `width` characters and truncated only past three lines."""
    return textwrap.fill(escape_label(label, 3 * width), width)


def _truncate_middle(text: str, width: int) -> str:
    half = (width - 1) // 2
    return text if len(text) <= width else f"{text[:half]}…{text[-half:]}"


def assign_colours(labels: Iterable[str]) -> dict[str, str]:
    """Give each label a distinct colour by its alphabetical rank, so that colours agree across plots."""
    names = sorted(set(labels))
    return dict(zip(names, list_colours(len(names)), strict=True))


def list_colours(count: int) -> list[str]:
    """Return `count` distinct colours, the most distinct first: Okabe-Ito's if they suffice."""
    if count <= len(OKABE_ITO):
        return list(OKABE_ITO[:count])
    # tab20 alternates dark and light shades of each hue.
    palette = [*colormaps["tab20"](np.r_[0:20:2, 1:20:2]), *colormaps["tab20b"](np.arange(20))]
    palette += list(colormaps["turbo"](np.linspace(0, 1, max(count - len(palette), 0))))
    return list(map(to_hex, palette[:count]))


def add_side_legend(handles: Mapping[str, Any], title: str | None, ax: Axes) -> None:
    """Put a legend of labelled artists to the right of the axes, unless it has too many entries to read."""
    if len(handles) <= MAX_LEGEND_LEVELS:
        ax.legend(
            handles.values(),
            escape_labels(handles, 32),
            title=title and escape_label(title, 32),
            loc="upper left",
            bbox_to_anchor=(1, 1),
            ncols=-(-len(handles) // _LEGEND_ROWS),
            fontsize="small" if len(handles) > len(OKABE_ITO) else None,
            frameon=False,
        )


def draw_coloured_points(x: ArrayLike, y: ArrayLike, column: pd.Series | None, ax: Axes) -> None:
    """Draw points coloured by a column, with a colour bar or a legend. Groups also differ in their marker."""
    x, y = np.asarray(x), np.asarray(y)
    if column is None:
        ax.scatter(x, y, s=16, color=OKABE_ITO[0])
        return
    is_known = column.notna().to_numpy()
    ax.scatter(x[~is_known], y[~is_known], s=16, color=GREY)
    if is_numeric(column):
        points = ax.scatter(x[is_known], y[is_known], s=16, c=column[is_known])
        ax.figure.colorbar(points, ax=ax, label=escape_label(column.name))
        return
    handles = {
        level: ax.scatter(x[column == level], y[column == level], s=16, color=colour, marker=marker)
        for (level, colour), marker in zip(assign_colours(column.dropna()).items(), cycle(MARKERS))
    }
    add_side_legend(handles, column.name, ax)


def set_category_ticks(names: Sequence[str], ax: Axes) -> None:
    """Label positions 0, 1, ... on the x axis. Labels are wrapped, or else rotated and shrunk, to avoid overlap."""
    size = FontProperties(size=rcParams["xtick.labelsize"]).get_size_in_points()
    spacing = 0.8 * ax.bbox.width * 72 / ax.figure.dpi / max(len(names), 1)  # In points, with room for the layout.
    width = int(spacing / (0.75 * size))
    wrapped = [textwrap.wrap(name, max(width, 1), break_long_words=False) for name in names]
    if all(len(lines) <= _MAX_TICK_LINES and max(map(len, lines), default=0) <= width for lines in wrapped):
        ax.set_xticks(range(len(names)), map("\n".join, wrapped))
    else:
        ax.set_xticks(range(len(names)), names, rotation=90, size=min(size, 0.85 * spacing))


def compute_strip_positions(groups: pd.Series, units: pd.Series | None = None) -> pd.Series:
    """Return each point's x: the index of its group plus an offset, which the points of one of `units` share."""
    indices = np.arange(len(groups))
    if units is not None:
        codes = pd.factorize(units)[0]
        indices = np.where(codes < 0, indices, codes)
    # Golden-ratio steps spread the points evenly and deterministically.
    offsets = (0.5 if units is None else 0.3) * (indices * 0.618034 % 1 - 0.5)
    return pd.Series(pd.factorize(groups, sort=True)[0] + offsets, groups.index)


def draw_strip_plot(
    values: pd.Series,
    groups: pd.Series,
    ax: Axes,
    *,
    colour_by: pd.Series | None = None,
    has_legend: bool = False,
    units: pd.Series | None = None,
) -> Axes:
    """Draw each group's values as points, with a bar at the median. See `compute_strip_positions`."""
    codes, levels = pd.factorize(groups, sort=True)
    colour_by = groups if colour_by is None else colour_by
    x = compute_strip_positions(groups, units)
    if has_legend:
        draw_coloured_points(x, values, colour_by, ax)
    else:
        palette, is_crowded = assign_colours(colour_by), len(codes) > 300
        ax.scatter(
            x, values, s=5 if is_crowded else 16, c=[palette[key] for key in colour_by], lw=0, rasterized=is_crowded
        )
    positions = np.arange(len(levels))
    ax.hlines(values.groupby(codes).median(), positions - 0.35, positions + 0.35, color="black", linewidth=1.2)
    set_category_ticks(escape_labels(levels, 48), ax)
    ax.set_xlim(-0.6, len(levels) - 0.4)
    return ax


def compute_heatmap_size(table: pd.DataFrame, *, cell_width: float = 0.36) -> tuple[float, float]:
    """Return the size in inches that `draw_heatmap` needs for a table and its labels."""
    rows, columns = (max(map(len, escape_labels(names)), default=0) for names in table.axes)
    width = 1.2 + 0.08 * rows + max(cell_width * table.shape[1], 1)
    return width, 0.4 + 0.08 * columns + max(0.24 * len(table), 1.4)


def draw_heatmap(
    table: pd.DataFrame,
    ax: Axes,
    *,
    label: str,
    signed: bool,
    text: pd.DataFrame | None = None,
    name_columns: bool = True,
    min_range: float = 1e-12,
) -> Axes:
    """Draw a labelled table with a colour bar, and `text` in its cells. Missing values are grey.

    The colour scale reaches at least `min_range`, which keeps a table of noise pale.
    """
    values = table.to_numpy(dtype=float)
    top = float(np.nanmax(np.abs(values), initial=min_range))
    palette = colormaps["RdBu_r" if signed else "viridis"].with_extremes(bad="#CFCFCF")
    image = ax.imshow(values, cmap=palette, vmin=-top if signed else 0, vmax=top, aspect="auto", interpolation="none")
    names = escape_labels(table.columns) if name_columns else []
    set_category_ticks(names, ax)
    ax.set_yticks(range(table.shape[0]), escape_labels(table.index))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.figure.colorbar(image, ax=ax, label=label, aspect=25)
    if text is not None:
        is_dark = image.to_rgba(values)[..., :3] @ [0.3, 0.59, 0.11] < 0.5
        for (row, column), content in np.ndenumerate(text.to_numpy()):
            if content:
                colour = "white" if is_dark[row, column] else "black"
                ax.text(column, row, content, ha="center", va="center", color=colour, size="small", in_layout=False)
    return ax
