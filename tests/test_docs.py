"""The manual's relative links and anchors resolve, and its index and options are complete."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from polyrail import EngineOptions, SamplingParams

ROOT = Path(__file__).resolve().parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *DOCS]


def prose(page):
    """The page without its code blocks, in which a comment would look like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in relative_links(ROOT / "README.md")}
    assert [page.name for page in DOCS if page not in linked] == []


def test_every_option_and_sampling_field_is_documented():
    manual = prose(ROOT / "docs/python.md") + prose(ROOT / "docs/beams.md")
    names = [field.name for field in (*fields(EngineOptions), *fields(SamplingParams))]
    assert [name for name in names if f"`{name}`" not in manual] == []
