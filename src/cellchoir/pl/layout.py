"""Figures that are large enough for their labels."""

from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import FixedLocator

_MIN_DATA_SHARE = 0.5  # Of the figure's initial width and height.
_TICK_SPACING = 1.12  # Distance between labelled ticks, relative to the size of a label.
_PADDING_INCHES = 0.12
_MAX_SHORT_LABEL, _MAX_SHORT_LEGEND = 24, 10


def fit_new_figure[**P, R: Axes | FigureBase](plot: Callable[P, R]) -> Callable[P, R]:
    """Apply `enlarge_figure` to the figure that `plot` creates. A figure of the caller's keeps its size."""

    @wraps(plot)
    def draw_and_enlarge(*args: P.args, **keywords: P.kwargs) -> R:
        drawn = plot(*args, **keywords)
        if keywords.get("ax") is None and keywords.get("figure") is None:
            enlarge_figure(cast("Figure", drawn.get_figure(root=True)))
        return drawn

    return draw_and_enlarge


def has_large_labels(figure: Figure) -> bool:
    """Return whether a tick label or legend entry is long, or a legend has many. No text is measured."""
    legends = [*figure.legends, *filter(None, (ax.get_legend() for ax in figure.axes))]
    texts = [tick.label1 for ax in figure.axes for axis in (ax.xaxis, ax.yaxis) for tick in axis.majorTicks]
    texts += [text for legend in legends for text in legend.get_texts()]
    is_long = any(len(text.get_text()) > _MAX_SHORT_LABEL for text in texts)
    return is_long or any(len(legend.get_texts()) > _MAX_SHORT_LEGEND for legend in legends)


def enlarge_figure(figure: Figure) -> None:
    """Enlarge a figure of equal panels until its labels fit around the data without overlap. Call before the layout."""
    panels = [(ax, spec) for ax in figure.axes if (spec := ax.get_subplotspec())]
    colour_bars = [ax for ax in figure.axes if ax.get_subplotspec() is None]
    bar_width = sum(_measure_margins(ax)[0] + ax.bbox.width for ax in colour_bars)
    bar_length = max((ax.yaxis.label.get_window_extent().height for ax in colour_bars), default=0)
    initial = np.array(figure.bbox.size)
    widths, heights = defaultdict[int, float](float), defaultdict[int, float](float)
    for ax, spec in panels:
        row_count, column_count = spec.get_geometry()[:2]
        data_size = np.maximum(_measure_contents(ax), _MIN_DATA_SHARE * initial / (column_count, row_count))
        size = np.maximum(data_size, (0, bar_length)) + _measure_margins(ax) + _PADDING_INCHES * figure.dpi
        widths[spec.colspan.start] = max(widths[spec.colspan.start], size[0])
        heights[spec.rowspan.start] = max(heights[spec.rowspan.start], size[1])
    legends = 1.05 * np.max([(0, 0), *(legend.get_window_extent().size for legend in figure.legends)], axis=0)
    required = max(sum(widths.values()) + bar_width, legends[0]), sum(heights.values()) + legends[1]
    figure.set_size_inches(*np.maximum(initial, required) / figure.dpi)


def _measure_margins(ax: Axes) -> np.ndarray:
    """Return the width and height in pixels that labels and legends take outside the axes."""
    box = ax.get_tightbbox(for_layout_only=True) or ax.bbox
    return np.asarray(np.subtract(box.size, ax.bbox.size))


def _measure_contents(ax: Axes) -> np.ndarray:
    """Return the width and height in pixels that the axes need along their tick labels, titles and legend."""
    sizes = [(_measure_ticks(ax.xaxis, 0), _measure_ticks(ax.yaxis, 1))] if ax.axison else []
    sizes += [(text.get_window_extent().width, 0) for text in (ax.title, ax.xaxis.label)]
    sizes.append((0, ax.yaxis.label.get_window_extent().height))
    if (legend := ax.get_legend()) is not None:
        sizes.append((0, legend.get_window_extent().height))
    return np.asarray(np.max(sizes, axis=0))


def _measure_ticks(axis: Axis, dimension: int) -> float:
    if not isinstance(axis.get_major_locator(), FixedLocator):
        return 0
    extents = [label.get_window_extent().size[dimension] for label in axis.get_ticklabels()]
    return float(_TICK_SPACING * len(extents) * max(extents, default=0))
