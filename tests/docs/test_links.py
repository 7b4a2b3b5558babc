"""Every relative link in the README, the changelog and the docs leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.reading import REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def prose(page):
    """Return a page's text without its code blocks, in which `#` starts a comment and brackets are code."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub gives a page's headings. It numbers a repeated heading from its second use."""
    found = set()
    uses = Counter()
    for heading in re.findall(r"^#+ +(.+)$", prose(page), re.MULTILINE):
        text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading.strip())
        anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        found.add(f"{anchor}-{uses[anchor]}" if uses[anchor] else anchor)
        uses[anchor] += 1
    return found


def broken_links(page):
    """Return the page's relative links whose file or heading does not exist."""
    broken = []
    without_code = re.sub(r"`[^`\n]+`", "code", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)", without_code):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / (unquote(parts.path) or page.name)
        names_heading = parts.fragment and target.suffix == ".md"
        if not target.exists() or (names_heading and parts.fragment not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text(
        "# Other\n\n## `chat`, and more\n\n## Keys\n\n## Keys\n\n```sh\n# comment\n```\n"
    )
    good = ["other.md", "other.md#chat-and-more", "other.md#keys-1", "#page", "https://example.com/gone.md"]
    bad = ["gone.md", "other.md#comment", "other.md#keys-2", "#other"]
    page = tmp_path / "page.md"
    page.write_text("# Page\n\n`rewards[0](text)` " + " ".join(f"[`text`]({link})" for link in good + bad))
    assert broken_links(page) == bad
