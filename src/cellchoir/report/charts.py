"""The interactive parts of a report. `templates/charts.js` draws them in the browser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from cellchoir.design.columns import is_numeric


@dataclass(frozen=True)
class Chart:
    """A figure of one `kind`, whose `data` is JSON."""

    kind: Literal["heatmap", "points", "scores", "genes"]
    caption: str
    data: Mapping[str, Any]


def build_heatmap(
    table: pd.DataFrame, caption: str, *, label: str, scale: Literal["linear", "signed", "log"] = "linear"
) -> Chart:
    """Show a labelled matrix. If its columns are named "gene", a click selects that gene."""
    data = {
        "rows": list(map(str, table.index)),
        "columns": list(map(str, table.columns)),
        "axes": [table.index.name or "row", table.columns.name or "column"],
        "values": _to_json_list(pd.Series(table.to_numpy(dtype=float).ravel())),
    }
    return Chart("heatmap", caption, data | {"label": label, "scale": scale})


def build_point_chart(
    table: pd.DataFrame,
    caption: str,
    *,
    x: str,
    y: str,
    colour: str | None = None,
    interval: tuple[str, str] | None = None,
    rule: float | None = None,
    levels: Mapping[str, Sequence[str]] | None = None,
    is_signed: bool = False,
) -> Chart:
    """Show each row as a point, with all its columns on hover.

    Parameters
    ----------
    x, y, colour
        Columns of numbers or of labels. Points of different colours on one label are offset from each other.
    interval
        The columns of each point's lower and upper limit along `x`.
    rule
        A value of `x` to mark with a line.
    levels
        The order of the labels of a column. By default it is that of their first rows.
    is_signed
        Whether the colour scale is centred on zero.
    """
    columns = {str(name): _to_json_list(column) for name, column in table.items()}
    encoding = {"x": x, "y": y, "colour": colour, "interval": interval, "rule": rule, "isSigned": is_signed}
    return Chart("points", caption, encoding | {"columns": columns, "levels": levels or {}})


def build_score_chart(
    scores: pd.DataFrame, samples: pd.DataFrame, caption: str, *, defaults: Mapping[str, str], donor: str | None
) -> Chart:
    """Plot the selected factor's scores against any sample column or other factor.

    `defaults` gives the column that each factor is first shown against.
    """
    variables = [
        {"name": str(name), "values": _to_json_list(column), "levels": _list_levels(column)}
        for table in (samples.loc[scores.index], scores)
        for name, column in table.items()
        if table is scores or column.nunique() > 1
    ]
    data = {"samples": list(scores.index), "factors": list(scores.columns), "variables": variables}
    return Chart("scores", caption, data | {"defaults": dict(defaults), "donor": donor})


def _list_levels(column: pd.Series) -> Sequence[str] | None:
    return None if is_numeric(column) else [str(level) for level in column.dropna().sort_values().unique()]


def _to_json_list(column: pd.Series) -> list[Any]:
    """Return numbers to five significant digits, any other value as text, and None for a missing one."""
    if is_numeric(column):
        numbers = column.to_numpy(dtype=float, na_value=np.nan).tolist()
        return [float(f"{number:.5g}") if abs(number) < np.inf else None for number in numbers]
    return [None if is_missing else str(value) for value, is_missing in zip(column, column.isna(), strict=True)]
