import re

import pytest

import checkpoint
import trackable
from tests.docs import PAGES, ROOT, programs
from tests.helpers import python


@pytest.mark.parametrize("page", programs(need_peers=False))
def test_examples_run(page, tmp_path):
    python("-c", programs(need_peers=False)[page], cwd=tmp_path)


def test_every_public_name_exists_and_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text()
    for package in checkpoint, trackable:
        for name in package.__all__:
            assert getattr(package, name) and re.search(rf"`{name}\b", reference), name


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    named = re.findall(r"`([\w/]+\.pyi?)`", text)
    assert len(named) > 20
    assert [
        n for n in named if not ((ROOT / "checkpoint" / n).exists() or (ROOT / n).exists())
    ] == []


def test_links_lead_somewhere():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert len(links) > 50 and [link for link in links if not link.exists()] == []
