"""The page of a run's history in a real browser, and its norms against the frameworks' own."""

import math
import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import checkpoint
from checkpoint import Checkpoint, CheckpointManager
from checkpoint.support.phrases import printable
from tests.cli.test_commands import HOSTILE
from tests.cli.test_run_commands import diverging_run, many_saves
from tests.helpers import VALUE, damage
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


@pytest.fixture
def visit(page, ckpt, tmp_path):
    def open_page(run, *arguments, size=WIDE):
        ckpt("history", run, "-o", tmp_path / "made.html", "--force", *arguments)
        show(page, (tmp_path / "made.html").read_text("utf-8"), tmp_path, size)

    return open_page


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def shown_norms(page):
    values = map(float, texts(page, "#layers .value"))
    return dict(zip(texts(page, "#layers .name"), values, strict=True))


def tab_to(page, selector):
    for _ in range(30):
        press(page, "Tab")
        assert focus_is_seen(page), focused_text(page)
        if page.locator(selector).evaluate("it => it === document.activeElement"):
            return
    pytest.fail(f"Tab does not reach {selector}")


@pytest.mark.parametrize("size", [WIDE, NARROW])
def test_where_it_went_wrong_by_keyboard(page, visit, tmp_path, size):
    diverging_run(tmp_path / "run")
    damage(str(tmp_path / "run/ckpt-1"), "model/body/bias" + VALUE)
    visit(tmp_path / "run", size=size)
    assert texts(page, "#findings p") == [
        "First save that is not finite: ckpt-5, in model/head/kernel",
        "Last finite save before it: ckpt-4.",
        "First layer to jump: model/head, whose norm grew ×8.7 from ckpt-3 to ckpt-4.",  # noqa: RUF001
        "First layer that is not finite: model/head, at ckpt-5.",
        "1 save could not be read: ckpt-1. The table says why.",
    ]
    assert texts(page, "td:has(.mark)") == ["ckpt-4last finite", "ckpt-5first not finite"]
    expect(page.locator("#rows tr").first).to_contain_text("Could not be read")
    metric = page.locator("#plots figure").first
    for line, x in (".last", 600), (".first", 800):
        expect(metric.locator(line)).to_have_attribute("d", f"M{x} 0V100")
    assert not scrolls_sideways(page) and faint_text(page) == {}

    tab_to(page, "#save")
    assert texts(page, "#plots .value") == ["nan", "0.625"]
    press(page, "ArrowLeft", "ArrowLeft")
    assert texts(page, "#chosen, [aria-current=true] button") == ["ckpt-3", "ckpt-3"]
    assert texts(page, "#plots .value") == ["1", "0.375"]
    assert metric.locator(".y span").all_text_contents() == ["20", "10", "0"]
    tab_to(page, "#to")
    press(page, "Enter")
    labels = metric.locator(".y span, .x span").all_text_contents()
    assert labels == ["1", "0.5", "0", "ckpt-1", "ckpt-3"]
    expect(metric.locator(".line")).to_have_attribute("d", "M0.0 0.0L500.0 100.0L1000.0 0.0")
    tab_to(page, "#filter")
    page.keyboard.type("BODY")
    assert shown_norms(page) == {"model/body": pytest.approx(8**0.5, 1e-5)}
    tab_to(page, "#rows tr:last-child button")
    press(page, "Enter")
    assert texts(page, "#chosen") == ["ckpt-6, not finite"] and focused_text(page) == "ckpt-6"
    for _ in range(15):
        press(page, "Shift+Tab")
        assert focus_is_seen(page), focused_text(page)


def test_hundreds_of_layers(page, visit, tmp_path):
    layers = [{"w": np.ones(1)} for _ in range(300)]
    manager = CheckpointManager(Checkpoint(net=layers), tmp_path / "run", None)
    for step in range(9):
        layers[217]["w"][0] = 10 if step >= 3 else 1
        layers[40]["w"][0] = 1e4 if step >= 7 else 1
        manager.save()
    visit(tmp_path / "run", "--norms", 5)
    expect(page.locator("#sample")).to_contain_text("From 5 of 9 saves")
    expect(page.locator("#findings")).to_contain_text("First layer to jump: net/217")
    assert texts(page, "#layers .name")[:3] == ["net/217", "net/40", "net/0"]
    assert page.locator("#overview .other").count() == 299
    page.get_by_label("Sort by").select_option("change")
    assert texts(page, "#layers .name")[:2] == ["net/40", "net/217"]
    assert texts(page, "#overview .y span") == ["10000", "100", "1"]
    page.get_by_label("Scale").select_option("linear")
    assert texts(page, "#overview .y span") == ["10000", "5000", "1"]
    page.get_by_label("Sort by").select_option("name")
    page.get_by_role("button", name="Next layers").focus()
    press(page, *["Enter"] * 13)
    assert texts(page, "#layers .name") == [f"net/{i}" for i in range(288, 300)]
    assert focused_text(page) == "Next layers"
    page.get_by_role("button", name="net/217").click()
    assert texts(page, "#count, #layers .name") == ["1 of 300 layers", "net/217"]
    page.locator("#layers svg").click(position={"x": 2, "y": 9})
    assert texts(page, "#chosen, #layers .value") == ["ckpt-1", "1"]


def test_10000_saves(page, visit, folder_in_memory):
    many_saves(folder_in_memory, 10_000)
    visit(folder_in_memory, "--norms", 0)
    assert texts(page, "#sample") == ["No save was read, because of --norms 0."]
    assert texts(page, "#rows button")[-1] == "ckpt-10000"
    page.locator("#save").press("Home")
    assert texts(page, "#rows button") == [f"ckpt-{i}" for i in range(1, 101)]


def test_a_run_that_recovers(page, visit, tmp_path):
    root = Checkpoint(w=np.ones(1))
    manager = CheckpointManager(root, tmp_path / "run", None)
    for values, said in (
        ([1, math.nan, 1], "The run is finite again after ckpt-2."),
        ([math.inf], "The run recovered, and turned again after ckpt-3, its last finite save."),
    ):
        with pytest.warns(checkpoint.CheckpointWarning, match="turned NaN or infinite"):
            for root.w[0] in values:
                manager.save()
        visit(tmp_path / "run")
        assert said in texts(page, "#findings p")


def test_notes_and_names_stay_text(page, visit, tmp_path):
    run, name = tmp_path / "<img src=x>", "<img src=x onerror=document.title=1>" + "long" * 30
    root = Checkpoint(m={name: {"w": np.ones(1)}})
    manager = CheckpointManager(root, run, None, checkpoint_name=name)
    manager.save(notes={HOSTILE: 1, "text": "<!--<script>" + HOSTILE})
    root.m[name]["w"][0] = math.nan
    with pytest.warns(checkpoint.CheckpointWarning, match="turned NaN or infinite"):
        manager.save()
    visit(run, size=NARROW)
    assert page.locator("img").count() == 0 and page.title() == str(run)
    assert texts(page, "#plots .name, #layers .name") == [printable(HOSTILE), f"m/{name}"]
    assert texts(page, "#rows button") == [f"{name}-1", f"{name}-2"]
    assert f"text=<!--<script>{printable(HOSTILE)}" in texts(page, "#rows tr")[0]
    assert not scrolls_sideways(page)


def norm_of(layer):
    return float(torch.cat([p.detach().double().flatten() for p in layer.parameters()]).norm())


@pytest.mark.filterwarnings("ignore:.* turned NaN or infinite")
@pytest.mark.parametrize("writer", ["manager", "lightning", "transformers"])
def test_a_torch_run_that_diverges(page, visit, tmp_path, writer):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    opt, batch = torch.optim.SGD(net.parameters(), 3.0, momentum=0.9), torch.randn(4, 4)
    run, norms = tmp_path / "run", []
    run.mkdir()
    manager = CheckpointManager(Checkpoint(model=net, opt=opt), run, None)
    for step in range(1, 13):
        opt.zero_grad()
        net(batch).square().mean().backward()
        opt.step()
        norms.append(list(map(norm_of, net)))
        if writer == "manager":
            manager.save()
        elif writer == "lightning":
            state = {"state_dict": net.state_dict(), "optimizer_states": [opt.state_dict()]}
            torch.save(state | {"pytorch-lightning_version": "2"}, run / f"step={step}.ckpt")
        else:
            (folder := run / f"checkpoint-{step}").mkdir()
            torch.save(net.state_dict(), folder / "pytorch_model.bin")
            torch.save(opt.state_dict(), folder / "optimizer.pt")
            (folder / "trainer_state.json").write_text("{}")
    visit(run, "--norms", 2)
    finite = sum(math.isfinite(sum(each)) for each in norms)
    turned, last = page.locator("#findings button").all()[:2]
    assert re.findall("[0-9]+", turned.text_content() + last.text_content()) == [
        str(finite + 1),
        str(finite),
    ]
    last.click()
    page.get_by_label("Sort by").select_option("name")
    assert list(shown_norms(page).values()) == pytest.approx(norms[finite - 1], 1e-5)
