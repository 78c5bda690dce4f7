"""One run of the checker, from paths to a result."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from seawall._check import summary
from seawall._check.causes import Causes
from seawall._check.findings import Findings
from seawall._check.model.codebase import Codebase
from seawall._check.model.scopes import Scope, scopes_of
from seawall._check.reading.deployment import Deployment
from seawall._check.reading.files import find_files
from seawall._check.reading.settings import Settings
from seawall._check.reading.sources import Text, Unreadable, read_source
from seawall._check.reading.versions import Versions
from seawall._check.result import Result, Skipped, shown
from seawall._check.rules import RULES
from seawall._check.rules.contract import GRAVEST_FIRST
from seawall._check.stack import read_stack
from seawall._check.standards import resolve_standards
from seawall._check.suppressions import Suppressions


def check(paths: list[Path], settings: Settings, baseline: Collection[str] = ()) -> Result:
    """`paths` are absolute. `baseline` holds the fingerprints of accepted defects."""
    standards, stack = resolve_standards(settings.root), read_stack(settings.root)
    result = Result(warnings=standards.warnings)
    with _room_for_trees():
        scopes, deployment, texts = _read(paths, settings, result)
        versions = Versions(settings.root, result.warnings)
        code = Codebase(scopes, deployment, texts.values(), versions, standards.numbers, settings)
        verdicts = {name: list(rule.judge(code)) for name, rule in RULES.items() if name not in settings.ignore}
        comments = Suppressions(texts.values(), RULES)
        findings = Findings(texts, comments, stack, settings.home, baseline, Causes(code, settings.home))
        result.findings = [finding for name, found in verdicts.items() for finding in findings.of(RULES[name], found)]
        result.dependencies = list(summary.dependencies(code, verdicts.get("silent-fallback", [])))
    result.findings.sort(key=lambda finding: (GRAVEST_FIRST.index(finding.level), finding.path, finding.line))
    result.checklist = list(
        summary.checklist(verdicts, result.findings, findings.ignored, findings.in_baseline, result.skipped)
    )
    result.questions = summary.questions(result.dependencies, verdicts)
    result.warnings += [f"{shown(path)}:{line}: {problem}" for path, line, problem in comments.problems]
    return result


def _read(paths: list[Path], settings: Settings, result: Result) -> tuple[list[Scope], Deployment, dict[Path, Text]]:
    files = find_files(paths, settings)
    scopes, deployment = [], Deployment()
    texts: dict[Path, Text] = {}
    for path in files.python:
        with _or_skipped(path, result):
            source = read_source(path)
            scopes += scopes_of(source)
            texts[path] = source
            result.files += 1
    for path in files.yaml:
        with _or_skipped(path, result):
            texts[path] = deployment.read_yaml(path)
    texts.update((path, text) for path in files.deployment if (text := deployment.read_other(path)))
    if not files.python and not deployment.containers:
        result.warnings.append("no Python files or Kubernetes probes were found")
    return scopes, deployment, texts


@contextmanager
def _or_skipped(path: Path, result: Result) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        result.skipped.append(Skipped(shown(path), str(error)))


@contextmanager
def _room_for_trees() -> Iterator[None]:
    """Following a name is recursive, and a tree may be some hundred levels deep."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 3000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
