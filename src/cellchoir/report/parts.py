"""The parts that a report is built from: sections of figures, tables and notes."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from cellchoir.errors import format_name_list
from cellchoir.io.tables.writer import write_table
from cellchoir.report.charts import Chart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = {
    "svg.fonttype": "none",  # The browser renders the text, in any script.
    "svg.hashsalt": "cellchoir",
    "figure.autolayout": False,  # A user's own settings must not enable a layout engine.
    "figure.constrained_layout.use": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class RenderedFigure:
    """A figure as SVG and its data as TSV, both in base64, and a caption."""

    caption: str
    svg: str
    tsv: str
    width: float


@dataclass(frozen=True)
class Table:
    """Rows of text. `row_count` counts those that are not shown as well, which `source` has."""

    caption: str
    columns: list[str]
    is_number: list[bool]
    rows: list[tuple[str, ...]]
    row_count: int
    collapsed: bool
    source: str = "the result directory"


@dataclass(frozen=True)
class FactorTabs:
    """Parts by factor. Only those of the selected factor are shown."""

    parts: Mapping[str, Sequence[Part]]


type Part = RenderedFigure | Table | Chart | FactorTabs | str


@dataclass(frozen=True)
class Section:
    """A titled part of the page. A string among its `parts` is a paragraph."""

    title: str
    parts: Sequence[Part]


@dataclass(frozen=True)
class Page:
    """One kind of report. The summary and settings are added to it, and the exclusions unless it `has_exclusions`."""

    title: str
    sections: Sequence[Section]
    methods: str
    has_exclusions: bool = False


def render_axes(
    draw: Callable[..., object], caption: str, *, size: tuple[float, float], data: pd.DataFrame | None = None
) -> RenderedFigure:
    """Draw on new axes of `size` inches, with a function that takes them as `ax`."""
    return render_figure(lambda figure: draw(ax=figure.subplots()), caption, size=size, data=data)


def render_figure(
    draw: Callable[[Figure], object], caption: str, *, size: tuple[float, float], data: pd.DataFrame | None = None
) -> RenderedFigure:
    """Draw on a new, empty figure of `size` inches. `data` is what the figure shows, and is offered for download."""
    import matplotlib as mpl  # A page of browser charts does not need this slow import.
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    from cellchoir.pl.layout import enlarge_figure, has_large_labels

    buffer, tsv = io.BytesIO(), io.BytesIO()
    if data is not None:
        write_table(data if isinstance(data.index, pd.RangeIndex) else data.reset_index(allow_duplicates=True), tsv)
    with mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # The font only measures; see svg.fonttype.
        figure = Figure(figsize=size, dpi=72, layout=(layout := ConstrainedLayoutEngine()))
        FigureCanvasSVG(figure)
        draw(figure)
        if has_large_labels(figure):  # `size` allows for the others, and measuring takes a sixth of the time.
            enlarge_figure(figure)
        layout.execute(figure)
        figure.set_layout_engine(None)  # With one, savefig would draw everything twice.
        figure.savefig(buffer, format="svg", dpi=200, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg_text, tsv_text = (base64.b64encode(file.getvalue()).decode() for file in (buffer, tsv))
    return RenderedFigure(caption, svg_text, tsv_text, figure.get_figwidth())


def render_table(frame: pd.DataFrame, caption: str, *, max_rows: int = 200, collapsed: bool = False) -> Table:
    """Show the first rows of a frame's columns. A `collapsed` table opens on a click."""
    rows = [tuple(map(_format_cell, row)) for row in frame.head(max_rows).itertuples(index=False, name=None)]
    is_number = [dtype.kind in "iuf" for dtype in frame.dtypes]
    return Table(caption, list(map(str, frame.columns)), is_number, rows, len(frame), collapsed)


def count_exclusions(dropped: pd.DataFrame) -> pd.DataFrame:
    """Return the number `n` and some `examples` of the exclusions of each kind, view, code and reason."""
    keys, names = ["kind", "view", "code", "reason"], dropped["name"].to_numpy()
    groups = dropped.groupby(keys, sort=False, observed=True).ngroup().to_numpy()
    indices = pd.Series(groups).groupby(groups).indices.values()
    return dropped.iloc[[rows[0] for rows in indices]][keys].assign(
        n=[len(rows) for rows in indices], examples=[format_name_list(names[rows[:5]], limit=4) for rows in indices]
    )


def render_exclusions(counts: pd.DataFrame) -> Part:
    """Show the table of `count_exclusions`."""
    if counts.empty:
        return "Nothing was dropped."
    caption = "Everything that was left out, grouped by reason. dropped.tsv names each one."
    return render_table(counts, caption, max_rows=400, collapsed=len(counts) > 30)


def _format_cell(value: object) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
    return str(value)
