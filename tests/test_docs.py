"""The examples in the README and docs/ run, and their links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.support.docs import ROOT, blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_examples_run(page, tmp_path):
    for info, text in blocks(page):
        if info.startswith("python "):
            compile(text, f"{page.name}, {info}", "exec")
    script = "\n".join(text for info, text in blocks(page) if info == "python")
    (tmp_path / "example.py").write_text(script, encoding="utf-8")
    run = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {
        (index.parent / path).resolve() for path in re.findall(r"\]\(([^)#]+)", index.read_text(encoding="utf-8"))
    }
    assert set(PAGES) - listed == {ROOT / "README.md", index}
