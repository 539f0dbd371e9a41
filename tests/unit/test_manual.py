"""The Markdown files point only at things that exist."""

import re
import subprocess
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def anchors(page):
    """The anchor that GitHub gives each heading."""
    found = tokens(page)
    headings = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for block in tokens(page):
        for token in block.children or []:
            if token.type == "link_open":
                yield token.attrs["href"]
            elif token.type == "image":
                yield token.attrs["src"]
            elif token.type == "html_inline":
                yield from re.findall(r'(?:src|href)="([^"]+)"', token.content)


def dead_links(page):
    dead = []
    for link in links(page):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / parts.path if parts.path else page
        if not target.exists() or (parts.fragment and parts.fragment not in anchors(target)):
            dead.append(link)
    return dead


def test_every_relative_link_and_anchor_resolves():
    names = subprocess.check_output(["git", "ls-files", "*.md"], cwd=ROOT, text=True).splitlines()
    assert "README.md" in names
    assert [(name, link) for name in names for link in dead_links((ROOT / name).resolve())] == []


def test_a_missing_file_and_a_missing_anchor_are_both_dead(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# One table's `fault`\n\n[a](#one-tables-fault) [b](#other) [c](gone.md) [d](page.md)\n")
    assert dead_links(page) == ["#other", "gone.md"]


def test_the_readme_links_to_every_page():
    linked = {urlsplit(link).path for link in links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} <= linked


def test_each_module_and_folder_that_the_architecture_names_exists():
    named = re.findall(r"`([\w/]+(?:\.pyx?|/))`", (ROOT / "docs" / "architecture.md").read_text())
    assert named
    assert [name for name in named if not any((ROOT / "daemon").rglob(name.removeprefix("daemon/")))] == []
