"""Run the tutorials as written, then use the reports that they made in a real browser."""

import contextlib
import glob
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import anndata
import matplotlib.pyplot as plt
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir.cli import app

DOCS = Path(__file__).parents[1] / "docs"
REPORTS = [f"programs/{name}" for name in ("model", "projected", "bulk_scores", "maps")]
REPORTS += [f"deconvolution/{name}" for name in ("weights", "fractions", "changes", "ranking")]


def run_tutorial(page):
    namespace = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        if language == "python":
            exec(code, namespace)
            continue
        for line in code.replace("\\\n", "").splitlines():
            arguments = [path for word in shlex.split(line) for path in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
            result = CliRunner().invoke(app, arguments[1:], catch_exceptions=False)
            assert result.exit_code == 0, result.output
    plt.close("all")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("tutorials")
    for name in ("programs", "deconvolution"):
        (root / name).mkdir()
        with contextlib.chdir(root / name):
            run_tutorial(DOCS / f"tutorial-{name}.md")
    return root


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("the browser tests need chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@contextlib.contextmanager
def open_report(browser, path):
    """Open a report in a narrow window, and fail on any console error or any request but for the file itself."""
    page, errors = browser.new_page(viewport={"width": 420, "height": 800}, offline=True), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not errors


def test_the_tutorials_find_what_they_planted(results):
    findings = " ".join(cc.load(results / "programs" / "model").findings())
    assert "condition disease" in findings
    assert "planted response" in findings
    truth = cc.simulate.simulate_mixtures(content=[6, 2, 3, 1], n_samples=20).cell_fractions[4:].to_numpy()
    before, after = (cc.load(results / "deconvolution" / name) for name in ("uncalibrated", "fractions"))
    assert before.cell_fractions is None
    assert abs(after.cell_fractions - truth).max(axis=None) < 0.05 < abs(before.rna_fractions - truth).max(axis=None)


def test_the_interferon_tutorial_runs_on_public_data(public_data, tmp_path):
    atlases = public_data / "atlas"
    cells = anndata.read_h5ad(atlases / "kang2018_ifnb" / "cells_16samples.h5ad")
    cells.obs = cells.obs[["donor", "condition", "cell_type"]].set_axis(["replicate", "label", "cell_type"], axis=1)
    with contextlib.chdir(tmp_path):
        cells.write_h5ad("kang.h5ad")
        shutil.copyfile(atlases / "gene_sets" / "h.all.v7.0.symbols.gmt", "hallmarks.gmt")
        pd.read_table(atlases / "ligand_receptor" / "consensus.tsv").to_csv("pairs.csv", index=False)
        run_tutorial(DOCS / "tutorial-interferon.md")
    headline = cc.load(tmp_path / "model").findings()[1]
    assert headline.startswith("Factor1 is higher with condition stim")
    assert "INTERFERON" in headline
    assert (tmp_path / "interferon-program.png").exists()


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_fits_a_phone_and_its_tables_sort_and_filter(browser, results, name):
    with open_report(browser, results / name / "report.html") as page:
        assert page.locator(".findings li").count()
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert page.evaluate("document.documentElement.scrollWidth") <= 420

        table = page.locator("table:has(td.number)").first
        title = table.locator("th.number").last
        cells = table.locator(f"td:nth-child({title.evaluate('(cell) => cell.cellIndex') + 1})")
        for descending in (False, True):
            title.locator("button").click()
            values = [float(text) for text in cells.all_text_contents() if text]
            assert values == sorted(values, reverse=descending)

        rows = page.locator("input.filter + * tbody").last.locator("tr")  # Only a long table has a filter.
        page.locator("input.filter").last.fill(" ".join(rows.first.locator("td").all_inner_texts()).upper())
        assert 0 < rows.filter(visible=True).count() < rows.count() / 2


def test_the_gene_search_shows_the_loadings(browser, results):
    loadings = cc.load(results / "programs" / "model").loadings
    gene = loadings["Factor1"].idxmin()[1]
    with open_report(browser, results / "programs" / "model" / "report.html") as page:
        page.get_by_label("Gene names").fill(gene.lower())
        expect(page.locator(".search output")).to_contain_text("found")
        rows = [row.locator("td").all_text_contents() for row in page.locator(".search tbody tr").all()]
        rows = [row for row in rows if row[2] == "fitted"]
        assert [row[1] for row in rows] == list(loadings.xs(gene, level="feature").index)
        for _, view, _, *values in rows:
            assert list(map(float, values)) == pytest.approx(loadings.loc[view, gene].tolist(), abs=0.0051)
        page.get_by_label("Gene names").fill("nonesuch")
        expect(page.locator(".search output")).to_contain_text("Not expressed in any view")


def test_a_gene_that_was_not_fitted_shows_its_significant_tests(browser, results):
    model = cc.load(results / "programs" / "model")
    tests = model.analyses["gene_tests"].set_index(["view", "feature"])
    tests = tests[~tests.index.isin(model.loadings.index)]
    view, gene = tests["p_value"].idxmin()
    own = tests.sort_index().loc[view, gene].set_index("factor").loc[model.scores.columns]
    with open_report(browser, results / "programs" / "model" / "report.html") as page:
        page.get_by_label("Gene names").fill(gene)
        expect(page.locator(".search output")).to_contain_text("found")
        rows = [row.locator("td").all_text_contents() for row in page.locator(".search tbody tr").all()]
    state, *values = next(row[2:] for row in rows if row[1] == view)
    assert state == "expressed, not fitted"
    assert any(values)
    expected = own["loading"].where(own["p_adjusted"] < 0.05).tolist()
    assert [float(value or "nan") for value in values] == pytest.approx(expected, abs=0.01, nan_ok=True)


def read_download(page, figure, extension):
    with page.expect_download() as download:
        figure.get_by_role("link", name=extension).click()
    return download.value.path()


def test_each_factor_can_be_selected_and_its_scores_downloaded(browser, results):
    model = cc.load(results / "programs" / "model")
    with open_report(browser, results / "programs" / "model" / "report.html") as page:
        figure = page.locator("[data-chart=scores]")
        for factor in reversed(model.scores.columns):
            page.get_by_role("button", name=factor, exact=True).first.click()
            page.get_by_label("Against").select_option("age")
            expect(page.locator("[data-factor]:visible")).to_have_attribute("data-factor", factor)
            table = pd.read_table(read_download(page, figure, "TSV"), index_col="sample")
            assert table[f"{factor} score"].to_dict() == pytest.approx(model.scores[factor].to_dict(), rel=1e-4)
            assert table["age"].to_dict() == pytest.approx(model.samples["age"].to_dict(), rel=1e-4)
        figure.locator("[aria-label=dot] circle").first.hover(force=True)
        expect(figure.locator("[aria-label=tip]")).to_contain_text(model.scores.index[0])


def test_a_gene_shows_its_expression_in_each_view(browser, results):
    model = cc.load(results / "programs" / "model")
    gene = model.loadings["Factor1"].idxmax()[1]
    with open_report(browser, results / "programs" / "model" / "report.html") as page:
        page.get_by_label("Gene names").fill(gene)
        table = pd.read_table(
            read_download(page, page.locator("[data-chart=genes]"), "TSV"), index_col=["view", "sample"]
        )
    expected = pd.concat({name: view[gene] for name, view in model.views.items() if gene in view})
    assert table[gene].to_dict() == pytest.approx(expected.to_dict(), abs=0.02 * (expected.max() - expected.min()))


def test_odd_labels_stay_text_in_the_page_and_in_a_downloaded_figure(browser, tmp_path):
    views = cc.simulate.simulate_views(n_views=3).views
    odd = {
        name: view.add_prefix("</script><b>")
        for name, view in zip(("<b>", "=$5_$", "_Mφ"), views.values(), strict=True)
    }
    cc.write_report(cc.fit_programs(odd), tmp_path / "report.html")
    with open_report(browser, tmp_path / "report.html") as page:
        page.get_by_label("Gene names").fill("</script>")
        expect(page.locator(".search td").first).to_contain_text("</script><b>")
        expect(page.locator("b")).to_have_count(0)
        figure = page.locator("[data-factor=Factor1] figure")
        assert set(odd) <= set(ElementTree.parse(read_download(page, figure, "SVG")).getroot().itertext())
        assert set(pd.read_table(read_download(page, figure, "TSV"))["view"]) == {"<b>", "'=$5_$", "_Mφ"}
