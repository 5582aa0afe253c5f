"""Plots of cell-cell communication."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, FancyArrowPatch

from cellchoir.design.significance import select_significant
from cellchoir.errors import InputError
from cellchoir.factor_model.model import FactorModel
from cellchoir.pl.circle import draw_labelled_circle
from cellchoir.pl.layout import fit_new_figure
from cellchoir.pl.style import (
    assign_colours,
    ensure_axes,
    escape_labels,
)
from cellchoir.programs.communication import select_top_interactions
from cellchoir.stats.multiple_testing import MAX_FDR

_MAX_LINE_WIDTH, _MAX_DOT_AREA, _NODE_AREA = 6, 130, 260
_MAX_LOG_P = 10


def communication_network(model: FactorModel, factor: str, *, n_edges: int = 20, ax: Axes | None = None) -> Axes:
    """Draw a factor's cell-cell communication as arrows from senders to receivers, in the sender's colour.

    An arrow's width is the total score of its significant interactions, each ligand counted once. The `n_edges`
    widest are drawn.
    """
    rows = _select_interactions(model, factor).drop_duplicates(["sender", "receiver", "ligand"])
    edges = rows.groupby(["sender", "receiver"])["score"].sum().nlargest(n_edges)
    colours = assign_colours(model.cell_types)
    ax, points = draw_labelled_circle(list(colours), ax, label_radius=1.3)
    positions = dict(zip(colours, points, strict=True))
    for (sender, receiver), score in edges[::-1].items():
        width, colour = max(_MAX_LINE_WIDTH * score / edges.max(), 0.4), colours[sender]
        if sender == receiver:
            ax.add_patch(Circle(1.13 * positions[sender], 0.12, fill=False, color=colour, linewidth=width, alpha=0.8))
        else:
            arrow = FancyArrowPatch(positions[sender], positions[receiver], arrowstyle="-|>", shrinkA=9, shrinkB=10)
            arrow.set(connectionstyle="arc3,rad=0.15", mutation_scale=10 + 1.5 * width)
            ax.add_patch(arrow).set(color=colour, linewidth=width, joinstyle="miter", capstyle="butt")
    ax.scatter(
        points[:, 0],
        points[:, 1],
        s=_NODE_AREA * min(1, 10 / len(points)),
        c=list(colours.values()),
        ec="white",
        zorder=3,
    )
    if len(edges):
        handles = [Line2D([], [], color="black", linewidth=_MAX_LINE_WIDTH * share) for share in (1, 0.25)]
        labels = [f"{edges.max() * share:.2g}" for share in (1, 0.25)]
        title = f"{factor}, sender → receiver: total score"
        ax.legend(handles, labels, title=title, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    else:
        ax.text(0, 0, "No significant interaction", ha="center", va="center")
    return ax


@fit_new_figure
def communication_dots(
    model: FactorModel, factor: str, *, n_pairs: int = 20, n_edges: int = 20, ax: Axes | None = None
) -> Axes:
    """Draw a dot plot of a factor's strongest significant ligand-receptor pairs, by sender and receiver.

    Colour is the score, red if the ligand rises with the factor and blue if it falls. Area is -log10 of the adjusted
    p-value. Each ligand shows at most two receptors.
    """
    rows = select_top_interactions(_select_interactions(model, factor), n_pairs=n_pairs, n_edges=n_edges)
    pairs = rows.drop_duplicates("y").sort_values("y")[["ligand", "receptor"]]
    edges = rows.drop_duplicates("x").sort_values("x")[["sender", "receiver"]]
    ax = ensure_axes(ax, (4.2 + 0.24 * len(edges), 2.8 + 0.22 * len(pairs)))
    if rows.empty:
        ax.text(0.5, 0.5, f"{factor}: no significant interaction", ha="center", va="center", transform=ax.transAxes)
        ax.set_axis_off()
        return ax
    limit, signed_scores = rows["score"].max(), rows["signed_score"]
    areas = _MAX_DOT_AREA * -np.log10(rows["p_adjusted"].clip(lower=10.0**-_MAX_LOG_P)) / _MAX_LOG_P
    dots = ax.scatter(
        rows["x"], rows["y"], areas, signed_scores, cmap="RdBu_r", vmin=-limit, vmax=limit, ec="grey", lw=0.4
    )
    ax.figure.colorbar(dots, ax=ax, label=f"Score, signed as the ligand's change with {factor}")
    handles = [ax.scatter([], [], _MAX_DOT_AREA * -np.log10(p) / _MAX_LOG_P, "grey") for p in (MAX_FDR, 1e-4, 1e-10)]
    labels = [f"{MAX_FDR:g}", "1e-4", "≤ 1e-10"]
    ax.legend(handles, labels, title="Adjusted p-value", loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
    ax.set_xticks(range(len(edges)), _format_arrows(edges), rotation=90)
    ax.set_yticks(range(len(pairs)), _format_arrows(pairs))
    ax.set(xlim=(-0.6, len(edges) - 0.4), ylim=(len(pairs) - 0.4, -0.6))
    ax.set(xlabel="Sender → receiver", ylabel="Ligand → receptor")
    return ax


def _select_interactions(model: FactorModel, factor: str) -> pd.DataFrame:
    """Return the factor's significant interactions, strongest first."""
    if "communication" not in model.analyses:
        raise InputError("The model has no communication table. Give ligand_receptor (--ligand-receptor) to the fit.")
    if factor not in model.scores:
        raise InputError(f"The model has no factor {factor!r}. It has {model.scores.shape[1]}, from 'Factor1' on.")
    table = model.analyses["communication"]
    return select_significant(table[table["factor"] == factor]).sort_index()


def _format_arrows(pairs: pd.DataFrame) -> list[str]:
    return escape_labels([f"{source} → {target}" for source, target in pairs.to_numpy()], 24)
