"""The HTML page in a real browser, and DOT through real Graphviz."""

import html
import shutil
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from checkpoint import Checkpoint
from checkpoint.catalog.catalog import Catalog
from checkpoint.cli.graph_export import export
from checkpoint.formats.opener import open_source
from checkpoint.support.phrases import printable
from tests.cli.test_commands import HOSTILE


def exported(root, prefix, format):
    with open_source(root.write(prefix)) as source:
        return export(Catalog(source), format)


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, errors = browser.new_context(offline=True).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert errors == []


def test_search_expand_and_hostile_names_at_100000_nodes(page, prefix, tmp_path):
    layers = [{name: np.zeros(2, "f4") for name in "abc"} for _ in range(25_000)]
    layers[-1][HOSTILE] = shared = np.zeros(7, "i1")
    (tmp_path / "g.html").write_text(
        exported(Checkpoint(layers=layers, alias=[shared]), prefix, "html")
    )
    page.goto((tmp_path / "g.html").as_uri())
    expect(page.locator("#status")).to_have_text("100,004 nodes")
    assert page.locator(".row").count() < 300
    layer = page.locator("button:text-is('5')")
    layer.click()
    expect(page.get_by_text("float32[2]")).to_have_count(3)
    layer.click()
    expect(page.get_by_text("float32[2]")).to_have_count(0)
    page.fill("#search", "</SCRIPT>")
    expect(page.locator("#status")).to_have_text("1 found")
    page.locator("#results .name").click()
    assert page.locator(".found .name").text_content() == HOSTILE
    assert page.locator("img").count() == 0 and page.title().startswith(prefix)


def test_graphviz_shows_names_as_they_are(prefix):
    dot = exported(Checkpoint(m={HOSTILE + "&lt;\\N": np.zeros(1)}), prefix, "dot")
    svg = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, text=True, check=True)
    assert printable(HOSTILE) + "&lt;\\N" in html.unescape(svg.stdout)
