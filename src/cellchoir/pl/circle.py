"""The circular layout of cell types that the network plots share."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from cellchoir.pl.style import ensure_axes, escape_labels

_MAX_HORIZONTAL_LABELS = 8
_INCHES_PER_CHARACTER, _FONT_SIZE = 0.072, 9


def draw_labelled_circle(names: Sequence[str], ax: Axes | None, *, label_radius: float) -> tuple[Axes, np.ndarray]:
    """Write `names` around the unit circle, clockwise from the top. Return the axes and the nodes' positions (n, 2).

    The limits of the axes include the labels. Those of many nodes run along the radius, so that they cannot overlap.
    """
    labels, is_radial = escape_labels(names, 32), len(names) > _MAX_HORIZONTAL_LABELS
    unit_inches = 1.2 + 0.02 * len(names)
    length = _INCHES_PER_CHARACTER * max(map(len, labels)) / unit_inches
    x_limit, y_limit = label_radius + length, label_radius + (length if is_radial else 0.2)
    ax = ensure_axes(ax, (2 * unit_inches * x_limit + 0.2, 2 * unit_inches * y_limit + 0.8))
    angles = np.linspace(90, -270, len(names), endpoint=False)
    points = np.column_stack([np.cos(np.radians(angles)), np.sin(np.radians(angles))])
    for label, angle, (x, y) in zip(labels, angles, label_radius * points, strict=True):
        is_left = x < -1e-9
        side = "center" if abs(x) < 1e-9 and not is_radial else "right" if is_left else "left"
        text = ax.text(x, y, label, size=_FONT_SIZE, ha=side, va="center")
        text.set(rotation=(angle + 180 * is_left) * is_radial, rotation_mode="anchor")
    ax.set(xlim=(-x_limit, x_limit), ylim=(-y_limit, y_limit), aspect="equal")
    ax.set_axis_off()
    return ax, points
