import re
from textwrap import dedent

import pytest

from seawall._check.reading.settings import read_settings
from seawall._check.rules import RULES
from seawall._check.run import check
from seawall._cli._group import seawall
from tests.support.cli import CliRunner


def without_a_fix(result):
    """The defects whose suggestion changes no line of code."""
    changes_code = r"(?m)^[+-]\s*[^#\s]"
    return [(each.rule, each.code) for each in result.defects if not re.search(changes_code, each.suggestion)]


class Project:
    def __init__(self, root):
        self.root = root

    def write(self, files):
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode())
        return self

    def check(self):
        return check([self.root], read_settings(self.root, RULES))

    def defects(self):
        return [(finding.path, finding.line) for finding in self.check().defects]

    def run(self, *arguments):
        return CliRunner().invoke(seawall, arguments, catch_exceptions=False)

    def expect(self, rule, files, header=""):
        """The rule must report just the lines that end in `# defect` or `# review`."""
        files = files if isinstance(files, dict) else {"app.py": files}
        files = {name: header * name.endswith(".py") + dedent(text) for name, text in files.items()}
        result = self.write(files).check()
        marked = {
            (f"{name}:{number}", mark[1])
            for name in files
            for number, line in enumerate((self.root / name).read_text().split("\n"), 1)
            if (mark := re.search(r"# (defect|review)$", line))
        }
        found = {
            (place, finding.level)
            for finding in result.findings
            for place in (f"{finding.path}:{finding.line}", *finding.also_at)
            if finding.rule == rule
        }
        assert not result.skipped
        assert not without_a_fix(result)
        assert found == marked


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)
