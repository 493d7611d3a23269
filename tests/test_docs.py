"""The manual's examples run, and its links lead somewhere."""

import re
import shutil

import pytest

from tests.support import ROOT, pages

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if pages.blocks(page.read_text())], ids=name_of)
def test_the_examples_run(page, project):
    done = project.python(pages.__file__, shutil.copy(page, project.path), timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_that_exist(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", pages.FENCE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_headings_that_exist(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", pages.FENCE.sub("", path.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    links = re.findall(r"\]\((?!\w+:)([^)#\s]*)#([^)]+)\)", page.read_text())
    assert [link for link in links if link[1] not in anchors(page.parent / link[0] if link[0] else page)] == []


def test_a_broken_example_is_reported_at_its_line(project):
    page = project.write("page.md", "```python\n# prices.py\nTEA = 3\n```\n\n```python\nassert TEA == 4\n```\n")
    done = project.python(pages.__file__, page)
    assert done.returncode == 1
    assert 'page.md", line 7' in done.stderr
    assert "AssertionError" in done.stderr
