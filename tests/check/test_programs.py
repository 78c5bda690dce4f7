"""Small whole programs, in `programs/`, judged by every rule at once.

A line that ends in `# defect: RULE` or `# review: RULE` must be reported so, and no other defect may be.
"""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from tests.check.conftest import without_a_fix
from tests.support.docs import ROOT


def programs():
    for file in sorted((Path(__file__).parent / "programs").glob("*.txt")):
        _, *parts = re.split(r"(?m)^=== (.+)\n", file.read_text())
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            first, *others = re.split(r"(?m)^--- (.+)\n", text)
            files = {"app.py": first, **dict(zip(others[::2], others[1::2], strict=True))}
            yield pytest.param({path: content.encode() for path, content in files.items()}, id=f"{file.stem}: {name}")


@pytest.mark.parametrize("files", list(programs()))
def test_program(project, files):
    result = project.write(files).check()
    marked = {
        (f"{path}:{number}", level, rule)
        for path, content in files.items()
        for number, line in enumerate(content.decode().split("\n"), 1)
        for level, rules in re.findall(r"# (defect|review|no review): ([a-z, -]*[a-z])", line)
        for rule in rules.split(", ")
    }
    found = {
        (place, each.level, each.rule)
        for each in result.findings
        for place in (f"{each.path}:{each.line}", *each.also_at)
    }
    missed = {each for each in marked - found if each[1] != "no review"}
    wrong = {
        (at, level, rule)
        for at, level, rule in found - marked
        if level == "defect" or (at, "no review", rule) in marked
    }
    assert not (missed or wrong or result.skipped), f"missed {sorted(missed)}, wrong {sorted(wrong)}"
    assert not without_a_fix(result)


@pytest.mark.parametrize("page", sorted((ROOT / "docs").rglob("*.md")), ids=lambda page: page.name)
def test_code_that_the_manual_recommends_has_no_defect(project, page):
    files = defaultdict(str)
    for name, block in re.findall(r'(?ms)^```python(?: title="(.*?)")?\n(.*?)^```', page.read_text()):
        files[f"shop/{name or 'page.py'}"] += block
    result = project.write(files).check()
    assert [(each.path, each.line, each.message) for each in result.defects] == []
    assert not result.skipped
