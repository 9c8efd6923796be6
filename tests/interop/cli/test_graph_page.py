"""The HTML page in a real browser, and DOT through real Graphviz."""

import html
import pathlib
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
from tests.helpers import FIXTURES, Node, damage
from tests.interop.cli.browser import (
    NARROW,
    WIDE,
    faint_text,
    focus_is_seen,
    focused_text,
    press,
    scrolls_sideways,
    show,
)
from trackable import Variable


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


def opened(page, path, tmp_path, size=WIDE):
    with open_source(path) as source:
        show(page, export(Catalog(source), "html"), tmp_path, size)


def results(page, text):
    page.fill("#search", text)
    return page.locator("#results .name").all_text_contents()


def note_of(page, path):
    assert results(page, path)[0] == path
    return page.locator("#results .note").first.locator("span").all_text_contents()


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
    opened(page, path, tmp_path, NARROW)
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


def tied():
    weight = Variable(np.ones((5, 2), "f4"))
    return Checkpoint(model=Node(embed=Node(weight=weight), head=Node(weight=weight)))


def tied_by_name(prefix):
    from safetensors.numpy import save_file

    tensors = {"model.embed.weight": np.ones((5, 2), "f4")}
    ties = {"model.head.weight": "model.embed.weight"}
    save_file(tensors, prefix + ".safetensors", ties)
    return prefix + ".safetensors"


def tied_in_a_state_dict(prefix):
    state = dict.fromkeys(["embed.weight", "head.weight"], np.ones((5, 2), "f4"))
    checkpoint.save({"model": state}, prefix + ".pt")
    return prefix + ".pt"


@pytest.mark.parametrize("make", [lambda p: tied().write(p), tied_by_name, tied_in_a_state_dict])
def test_a_tied_weight_is_shown_and_found_under_each_owner(make, page, prefix, tmp_path):
    opened(page, make(prefix), tmp_path)
    head = page.locator(".node:has(> .row > :text-is('head'))")
    assert head.locator(".link").all_text_contents() == ["weight → model/embed/weight"]
    assert "float32[5, 2]" in head.text_content()
    assert page.locator("#tree .number").first.text_content() == "10"
    assert results(page, "head.weight") == ["model/head/weight → model/embed/weight"]
    press(page, "Enter", "Enter")
    assert page.locator("#chosen .path code").text_content() == "model/embed/weight"


def test_a_path_through_a_link_is_found(page, tmp_path):
    opened(page, example_run(tmp_path / "run"), tmp_path)
    assert results(page, "owner") == ["model/layers/0/owner → model"]
    assert results(page, "model.layers.1.kernel") == ["model/head/kernel"]


@pytest.mark.parametrize("suffix", ["", ".pt", ".safetensors", ".npz"])
def test_plain_values_are_shown_as_text(suffix, page, ckpt, prefix, tmp_path):
    config = {"lr": 3e-4, "sizes": [8, 16], "drop": None, HOSTILE: HOSTILE, "long": "x" * 9000}
    state = {"w": np.ones(2), "epoch": 7, "loss": float("nan"), "seed": 2**63 - 1, "name": "é"}
    checkpoint.save(state | {"config": config}, prefix + suffix)
    opened(page, prefix + suffix, tmp_path, NARROW)
    shown = page.locator("#tree .plain:visible").all_text_contents()
    assert {"7", "nan", str(2**63 - 1), "'é'", "0.0003", "[8, 16]", "None"} <= set(shown)
    assert repr(HOSTILE) in shown and HOSTILE in page.locator(".name").all_text_contents()
    assert not scrolls_sideways(page)
    assert results(page, "0.0003") == ["config/lr"]
    assert note_of(page, "config/sizes/1") == ["16"]
    press(page, "Enter", "Enter", "c", "Enter")
    expect(page.get_by_label("Copy path")).to_have_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert ckpt("show", prefix + suffix, copied, "--json")["value"] == 16
    results(page, "onerror")
    press(page, "Enter", "Enter")
    assert page.locator("#chosen .value code").text_content() == repr(HOSTILE)
    assert page.locator("img").count() == 0 and page.title().startswith(prefix)


def test_large_plain_data_says_what_is_left_out(page, prefix, tmp_path):
    checkpoint.save({"w": np.ones(2), "log": list(range(5000)), "text": ["x" * 2**21]}, prefix)
    opened(page, prefix, tmp_path)
    assert note_of(page, "log")[-1] == "1,000 of 5,000 items listed"
    assert note_of(page, "text") == ["plain data, too large to show"]
    assert (tmp_path / "page.html").stat().st_size < 100_000


def test_sorting_by_parameters_is_not_sorting_by_size(page, prefix, tmp_path):
    tensors = {"w_a": np.ones(1, "f4"), "w_b": np.ones(4, "f8"), "w_c": np.ones(9, "i1")}
    opened(page, checkpoint.save_tensors(prefix, tensors), tmp_path)
    for order, letters in ("parameters", "cba"), ("size", "bca"), ("name", "abc"):
        page.select_option("#order", order)
        names = [f"w_{letter}" for letter in letters]
        assert page.locator("#tree .name").all_text_contents()[1:] == names
        assert results(page, "w_") == names


def many(prefix):
    return Checkpoint(layers=[{"w": np.ones(n % 7 + 1)} for n in range(450)]).write(prefix)


def test_every_result_can_be_reached_by_keyboard(page, prefix, tmp_path):
    opened(page, many(prefix), tmp_path)
    results(page, "float64")
    seen = page.locator("#results .row .name").all_text_contents()
    for first in "layers/200/w", "layers/400/w":
        page.locator("#results .row .name").last.focus()
        press(page, "Tab", "Enter")
        assert focused_text(page) == first and focus_is_seen(page)
        seen += page.locator("#results .row .name").all_text_contents()
    assert seen == [f"layers/{n}/w" for n in range(450)]
    expect(page.locator("#status")).to_have_text("450 found, showing 401\u2013450")
    press(page, "Shift+Tab", "Enter")
    assert focused_text(page) == "layers/200/w"
    assert results(page, "layers")[0] == "layers"


def test_back_returns_to_the_search_and_the_open_nodes(page, prefix, tmp_path):
    def view():
        names = page.locator("main .name:visible").all_text_contents()
        controls = page.input_value("#search"), page.input_value("#order")
        return names, controls, page.locator("#chosen:visible code").all_text_contents()

    opened(page, many(prefix), tmp_path)
    page.select_option("#order", "parameters")
    page.click("#tree button:text-is('13')")
    results(page, "float64")
    page.click("#results .pager")
    page.locator("#results .row .name").nth(150).focus()
    searched, result = view(), focused_text(page)
    press(page, "Enter")
    revealed = view()
    assert revealed[2][0] == result
    page.go_back()
    expect(page.locator("#search")).to_have_value("float64")
    assert view() == searched and focused_text(page) == result
    expect(page.locator(":focus")).to_be_in_viewport()
    page.go_forward()
    expect(page.locator("#search")).to_have_value("")
    assert view() == revealed
    page.goto("about:blank")
    page.go_back()
    assert view() == revealed
    page.go_back()
    expect(page.locator("#search")).to_have_value("float64")
    page.fill("#search", "")
    expect(page.locator("#tree button:text-is('13')")).to_have_attribute("aria-expanded", "true")
    opened_by_hand = view()
    page.reload()
    assert view() == opened_by_hand


@pytest.mark.parametrize("size", [WIDE, NARROW], ids=["wide", "narrow"])
def test_the_focus_is_never_under_the_panel(size, page, prefix, tmp_path):
    tensors = {f"w{n}": np.ones(2) for n in range(45)}
    opened(page, checkpoint.save_tensors(prefix, tensors), tmp_path, size)
    press(page, "/", "ArrowDown")
    for n in range(45):
        press(page, "Tab" if n % 3 else "ArrowDown")
        assert focused_text(page) == f"w{n}" and focus_is_seen(page)
        press(page, *["Escape", "Enter"] * (n % 2))
        assert focus_is_seen(page)
    press(page, "Enter", "c")
    assert focused_text(page) == "Copy" and focus_is_seen(page)
    press(page, "Escape")
    assert focused_text(page) == "w44" and page.locator("#chosen").is_hidden()
    press(page, "ArrowUp")
    assert focused_text(page) == "w43"
    press(page, "/", "c", "/")
    assert page.input_value("#search") == "c/"


def test_a_name_beneath_a_tensor_is_a_slot_only_if_an_optimizer_gave_it(page, prefix, tmp_path):
    names = ["dense", "dense/kernel", "dense/bias", "dense/bias/Adam"]
    opened(page, checkpoint.save_tensors(prefix, dict.fromkeys(names, np.ones(2))), tmp_path)
    assert note_of(page, "dense") == note_of(page, "dense/kernel") == ["float64[2]"]
    assert note_of(page, "dense/bias") == ["float64[2] + slots Adam"]


def in_two_shards(prefix):
    tensors = {"a/epoch": np.int64(3), "b/w": np.ones(100), "b/x": np.ones(100)}
    options = checkpoint.CheckpointOptions(max_shard_size=810)
    checkpoint.save_tensors(prefix, tensors, options=options)
    return pathlib.Path(prefix + ".data-00001-of-00002")


@pytest.mark.parametrize("is_missing", [True, False], ids=["missing", "short"])
def test_a_lost_shard_is_flagged(is_missing, page, prefix, tmp_path):
    shard = in_two_shards(prefix)
    opened(page, prefix, tmp_path)
    assert page.locator("#damage").is_hidden()
    shard.unlink() if is_missing else shard.write_bytes(shard.read_bytes()[:-1])
    opened(page, prefix, tmp_path, NARROW)
    banner = page.get_by_role("alert").text_content()
    assert "1 tensor cannot be read" in banner and shard.name in banner
    assert note_of(page, "b") == ["1 unreadable"]
    assert note_of(page, "a/epoch") == ["3", "int64[]"]
    page.click("#list")
    assert page.locator("#results .name").all_text_contents() == ["b/x"]
    page.click("#results .name")
    assert shard.name in page.locator("#chosen .problem").text_content()
    assert not scrolls_sideways(page) and faint_text(page) == {}


def test_a_damaged_value_is_flagged_and_hides_no_other(page, prefix, tmp_path):
    Checkpoint(epoch=3, step=4, config={"lr": 0.5, "drop": None}).write(prefix)
    damage(prefix, "epoch/.ATTRIBUTES/VARIABLE_VALUE")
    damage(prefix, "config/.ATTRIBUTES/PYTHON_VALUE")
    opened(page, prefix, tmp_path)
    assert "2 tensors cannot be read" in page.get_by_role("alert").text_content()
    assert note_of(page, "epoch") == ["int64[]", "unreadable"]
    assert note_of(page, "step") == ["4", "int64[]"]


def test_all_text_has_enough_contrast(page, tmp_path):
    opened(page, example_run(tmp_path / "run"), tmp_path)
    page.click("button:text-is('save_counter')")
    page.hover(".row .link")
    assert faint_text(page) == {}
    page.evaluate("document.documentElement.style.setProperty('--dim', '#7d8590')")
    assert faint_text(page)["light", "parameters"] == 3.73


@pytest.mark.parametrize("name", ["run.pt", "model.keras"])
def test_a_whole_file_is_not_flagged(name, page, tmp_path):
    opened(page, FIXTURES / "foreign" / name, tmp_path)
    assert page.locator("#damage").is_hidden()


def test_graphviz_shows_names_as_they_are(prefix):
    dot = exported(Checkpoint(m={HOSTILE + "&lt;\\N": np.zeros(1)}), prefix, "dot")
    svg = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, text=True, check=True)
    assert printable(HOSTILE) + "&lt;\\N" in html.unescape(svg.stdout)
