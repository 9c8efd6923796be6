"""The HTML page in a real browser, and DOT through real Graphviz."""

import html
import re
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

import checkpoint
from checkpoint import Checkpoint
from checkpoint.catalog.catalog import Catalog
from checkpoint.cli.graph_export import export
from checkpoint.opening.opener import open_source
from checkpoint.support.phrases import printable
from tests.cli.test_commands import HOSTILE, example_run
from tests.helpers import FIXTURES


def exported(root, prefix, format):
    with open_source(root.write(prefix)) as source:
        return export(Catalog(source), format)


def test_search_expand_and_hostile_names_at_100000_nodes(page, prefix, tmp_path):
    layers = [{name: np.zeros(2, "f4") for name in "abc"} for _ in range(25_000)]
    layers[-1][HOSTILE] = shared = np.zeros(7, "i1")
    (tmp_path / "g.html").write_text(
        exported(Checkpoint(layers=layers, alias=[shared]), prefix, "html")
    )
    page.goto((tmp_path / "g.html").as_uri())
    expect(page.locator("#status")).to_have_text("100,006 nodes")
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


def opened(page, path, tmp_path):
    with open_source(path) as source:
        (tmp_path / "g.html").write_text(export(Catalog(source), "html"))
    page.goto((tmp_path / "g.html").as_uri())


def name_based(folder):
    names = ["dense/kernel", "dense/kernel/Adam", "dense/kernel/Adam_1"]
    tensors = {name: np.ones((10, 64), "f4") for name in names} | {"conv1.weight": np.ones(3)}
    return checkpoint.save_tensors(folder / "names", tensors)


@pytest.mark.parametrize(
    "make",
    [
        name_based,
        lambda folder: example_run(folder / "run") and folder / "run",
        lambda _: FIXTURES / "foreign" / "run.pt",
        lambda _: FIXTURES / "foreign" / "model.keras",
    ],
    ids=["names", "objects", "torch", "keras"],
)
def test_on_a_phone_every_key_is_found_and_its_path_can_be_shown(make, page, ckpt, tmp_path):
    path = make(tmp_path) or tmp_path / "run"
    page.set_viewport_size({"width": 390, "height": 800})
    opened(page, path, tmp_path)
    tensors = ckpt("ls", path, "--json")["tensors"]
    assert len(tensors) >= 2
    for tensor in tensors:
        page.fill("#search", tensor["key"])
        page.locator("#results .name").first.click()
        keys = page.locator("#chosen .key code").all_text_contents()
        assert tensor["key"] in keys
        page.get_by_label("Copy path").click()
        expect(page.get_by_label("Copy path")).to_have_text("Copied")
        copied = page.evaluate("navigator.clipboard.readText()")
        assert ckpt("show", path, copied, "--json")["key"] in keys
        name = page.locator(".found .name").bounding_box()
        assert name["width"] > 250 and name["height"] < 50
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_shapes_slots_and_counts(page, ckpt, tmp_path):
    opened(page, path := name_based(tmp_path), tmp_path)
    for text in "(10, 64)", "10x64", "[10,64]", "adam_1", "dense.kernel":
        page.fill("#search", text)
        assert page.locator("#results .name").all_text_contents() == ["dense/kernel"]
    assert page.locator("#results .number").first.text_content() == "640"
    assert re.search(r" 640 .* kernel  float32\[10, 64\]  \+slots Adam, Adam_1", ckpt("tree", path))


def test_order_and_following_a_link(page, prefix, tmp_path):
    layers = {str(n): {"w": np.zeros(n)} for n in (1, 10, 2)}
    wide = {f"w{n}": np.zeros(1) for n in range(30)}
    root = Checkpoint(a=wide, layers=layers, z={"alias": {"deep": {"tie": layers["2"]}}})
    opened(page, root.write(prefix), tmp_path)

    def click(text):
        page.locator(f"#tree button:text-is('{text}')").click()

    def order():
        return [n for n in page.locator("#tree .name").all_text_contents() if n.isdigit()]

    click("layers")
    assert order() == ["1", "2", "10"]
    page.select_option("#order", "size")
    assert order() == ["10", "2", "1"]
    click("10")
    page.check("#all")
    for name in "z", "alias", "deep", "tie → layers/2":
        click(name)
    assert page.evaluate("document.activeElement.textContent") == "2"
    for name in "10", "deep", "a":
        expect(page.locator(f"button:text-is('{name}')")).to_have_attribute("aria-expanded", "true")


def test_graphviz_shows_names_as_they_are(prefix):
    dot = exported(Checkpoint(m={HOSTILE + "&lt;\\N": np.zeros(1)}), prefix, "dot")
    svg = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, text=True, check=True)
    assert printable(HOSTILE) + "&lt;\\N" in html.unescape(svg.stdout)
