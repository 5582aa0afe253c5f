"""Assemble a result's page and write it."""

import os
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from cellchoir.report.charts import Chart
from cellchoir.report.parts import (
    FactorTabs,
    Page,
    RenderedFigure,
    Section,
    Table,
    count_exclusions,
    render_exclusions,
    render_table,
)
from cellchoir.results.base import Result
from cellchoir.results.store import encode_json

_CHART_SCRIPTS = ("vendor/d3.min.js", "vendor/plot.umd.min.js", "charts.js", "explorer.js")


def write_report(result: Result, path: str | os.PathLike[str]) -> None:
    """Write one HTML file that shows `result` and needs no network."""
    write_page(result, result.findings(), path)


def write_page(result: Result, findings: Sequence[str], path: str | os.PathLike[str]) -> None:
    """Write the report of `result`, whose `findings` the caller has already computed."""
    page = _build_page(result)
    templates = Environment(
        loader=(loader := PackageLoader("cellchoir.report")), autoescape=True, undefined=StrictUndefined
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    for kind in (Chart, FactorTabs, RenderedFigure, Table):
        templates.tests[kind.__name__] = lambda part, kind=kind: isinstance(part, kind)
    exclusions = (
        []
        if page.has_exclusions
        else [Section("What was dropped", [render_exclusions(count_exclusions(result.dropped))])]
    )
    has_charts = any(isinstance(part, Chart) for section in page.sections for part in section.parts)
    html = templates.get_template("page.html").render(
        title=page.title,
        findings=findings,
        sections=[*page.sections, *exclusions, _render_methods(page.methods, result)],
        scripts=[loader.get_source(templates, name)[0] for name in ("page.js", *_CHART_SCRIPTS * has_charts)],
        version=version("cellchoir"),
    )
    Path(path).write_text(html, encoding="utf-8")


def _build_page(result: Result) -> Page:
    """Call `build_page` of the module that is named after the result's kind. Without one, show the result's tables."""
    if find_spec(module := f"cellchoir.report.{result.KIND}"):
        return cast("Page", import_module(module).build_page(result))
    sections = [Section(name, [render_table(table, f"{name}.tsv")]) for name, table in result.tables().items()]
    return Page(type(result).__name__, sections, "", has_exclusions=True)


def _render_methods(methods: str, result: Result) -> Section:
    settings = pd.DataFrame({"setting": list(result.settings), "value": map(encode_json, result.settings.values())})
    return Section("Methods", [methods, render_table(settings, "Settings", collapsed=True)])
