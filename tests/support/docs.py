"""The Python examples in the README and docs/, for tests to run."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


def blocks(page):
    """Each fenced block of a page, as (info string, text)."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [(token.info.strip(), token.content) for token in tokens if token.type == "fence"]


def find_page(name):
    """The manual's page with this file name, in whichever folder it is."""
    [page] = (ROOT / "docs").rglob(name)
    return page


def example(page, title):
    """The text of the block with title="`title`", on a page that is given by its file name or its path."""
    [text] = [
        text
        for info, text in blocks(page if isinstance(page, Path) else find_page(page))
        if info.endswith(f'title="{title}"')
    ]
    return text
