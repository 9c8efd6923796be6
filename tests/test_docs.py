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


@pytest.mark.parametrize("page, least", [("docs/architecture.md", 20), ("CONTRIBUTING.md", 5)])
def test_the_files_that_the_maintainers_pages_name_exist(page, least):
    named = re.findall(r"`([\w/]+\.pyi?)`", (ROOT / page).read_text())
    assert len(named) > least
    assert [
        n for n in named if not ((ROOT / "checkpoint" / n).exists() or (ROOT / n).exists())
    ] == []


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page.parent / path if path else page, anchor)
        for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 50 and [path for path, _ in links if not path.exists()] == []
    assert [(path, name) for path, name in links if name and name not in anchors(path)] == []
