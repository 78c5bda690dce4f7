"""One run of the checker, from paths to a result."""

import gc
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from seawall._check import CannotCheck, summary
from seawall._check.changes import checked_out
from seawall._check.findings import Accepted, Findings
from seawall._check.fingerprints import Site
from seawall._check.fixes.writing import Project
from seawall._check.masking import masked
from seawall._check.model.codebase import Codebase
from seawall._check.model.scopes import LexicalScope, scopes_of
from seawall._check.reading.deployment import Deployment
from seawall._check.reading.files import find_files
from seawall._check.reading.settings import CheckSettings
from seawall._check.reading.sources import Text, Unreadable, read_source
from seawall._check.reading.versions import Versions
from seawall._check.result import Result, Skipped, shown
from seawall._check.rules import RULES
from seawall._check.rules.contract import GRAVEST_FIRST, RuleVerdict
from seawall._check.stack import Stack, read_stack
from seawall._check.standards import resolve_standards
from seawall._check.suppressions import Suppressions
from seawall._check.team_numbers import Numbers


def check(
    paths: list[Path],
    settings: CheckSettings,
    baseline: Collection[str] = (),
    *,
    since: str | None = None,
    timeout: float | None = None,
) -> Result:
    """`paths` are absolute, and `baseline` holds the fingerprints of accepted defects.

    `since` is a commit whose findings are left out. `timeout` is the number of seconds that a fix gives a call.
    """
    standards, stack = resolve_standards(settings.root), read_stack(settings.root)
    numbers, result = standards.numbers, Result(warnings=standards.warnings)
    if "timeout" in numbers.set_by_team:
        if timeout and timeout > numbers.longest_timeout:
            raise CannotCheck(f"--timeout is {timeout:g} s, and your standards allow {numbers.longest_timeout:g} s")
        timeout = timeout or numbers.longest_timeout
    with _room_for_trees():
        earlier = None if since is None else _sites_in(since, paths, settings, numbers, result.warnings)
        accepted = Accepted(baseline, earlier)
        code, texts, verdicts = _judge(paths, settings, numbers, result)
        comments = Suppressions(texts.values(), RULES)
        findings = Findings(Project(code, timeout), texts, comments, stack, settings.home)
        for name, found in verdicts.items():
            result.findings += findings.of(RULES[name], found, accepted)
        result.dependencies = list(summary.dependencies(code, verdicts.get("silent-fallback", [])))
    result.findings.sort(key=lambda finding: (GRAVEST_FIRST.index(finding.level), finding.path, finding.line))
    result.patches = [findings.patches[path] for path in sorted(findings.patches)]
    result.checklist = list(
        summary.checklist(verdicts, result.findings, findings.ignored, findings.in_baseline, result.skipped)
    )
    result.questions = summary.questions(result.dependencies, verdicts)
    result.warnings += [f"{shown(path)}:{line}: {problem}" for path, line, problem in comments.problems]
    result.warnings = list(map(masked, result.warnings))
    return result


def _judge(
    paths: list[Path], settings: CheckSettings, numbers: Numbers, result: Result
) -> tuple[Codebase, dict[Path, Text], dict[str, list[RuleVerdict]]]:
    scopes, deployment, texts = _read(paths, settings, result)
    code = Codebase(scopes, deployment, texts.values(), Versions(settings.root, result.warnings), numbers, settings)
    return code, texts, {name: list(rule.judge(code)) for name, rule in RULES.items() if name not in settings.ignore}


def _sites_in(
    commit: str, paths: list[Path], settings: CheckSettings, numbers: Numbers, warnings: list[str]
) -> dict[str, list[Site]]:
    """Each rule's findings in an earlier commit, judged by today's settings and standards."""
    if outside := [path for path in paths if not path.is_relative_to(settings.root)]:
        raise CannotCheck(f"--diff compares one repository, and {outside[0]} is outside {settings.root}")
    with checked_out(commit, settings.root, warnings) as root:
        then = replace(settings, root=root, home=root / settings.home.relative_to(settings.root))
        old_paths = [root / path.relative_to(settings.root) for path in paths]
        is_renamed = not all(path.exists() for path in old_paths)
        code, texts, verdicts = _judge([root] if is_renamed else old_paths, then, numbers, Result())
        findings = Findings(Project(code, None), texts, Suppressions(texts.values(), RULES), Stack(), then.home)
        sites = {name: findings.sites(RULES[name], found) for name, found in verdicts.items()}
    del code, texts, verdicts, findings
    gc.collect()  # The two commits' trees need not be in memory together.

    def may_have_moved_here(site: Site) -> bool:
        path = Path(os.path.normpath(settings.home / site.path))
        return any(map(path.is_relative_to, paths)) or not path.exists()

    return {name: list(filter(may_have_moved_here, found)) for name, found in sites.items()}


def _read(
    paths: list[Path], settings: CheckSettings, result: Result
) -> tuple[list[LexicalScope], Deployment, dict[Path, Text]]:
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
