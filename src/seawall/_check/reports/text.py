"""The report that a person reads, and a rule's explanation."""

from collections.abc import Iterator
from textwrap import indent

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from seawall._check.reports.notices import printable, printable_lines
from seawall._check.result import Finding, Result
from seawall._check.rules.contract import Rule
from seawall._check.stack import Stack
from seawall._check.standards import Standards

_STYLES = {"pass": "green", "fail": "bold red", "needs review": "yellow", "not applicable": "dim"}
_MOST_NAMED = 6


def print_result(result: Result, console: Console) -> None:
    lines = (*_defects(result), *_reviews(result), *_questions(result))
    console.print(Segments(Segment(f"{printable(line)}\n", Style.parse(style)) for line, style in lines), crop=False)
    if result.dependencies:
        table = _table("Dependency", "Calls", "Timeout", "Retry", "Breaker", "Fallback")
        for each in result.dependencies:
            cells = (each.name, str(each.calls), each.timeout, each.retry, each.breaker, each.fallback)
            table.add_row(*(Text(printable(cell)) for cell in cells))
        console.print(table, "")
    table = _table("", "Check", "Result", "Defects", "Reviews", "Accepted")
    for check in result.checklist:
        counts = (str(count or "") for count in (check.defects, check.reviews, check.accepted))
        table.add_row(str(check.number), check.name, Text(check.status, _STYLES[check.status]), *counts)
    console.print(table, "")
    for skipped in result.skipped:
        console.print(Text(printable(f"Skipped {skipped.path}: {skipped.reason}"), "yellow"), soft_wrap=True)
    defects, reviews = len(result.defects), len(result.findings) - len(result.defects)
    console.print(
        Text(f"{_count(defects, 'defect')} and {_count(reviews, 'review')} in {_count(result.files, 'file')}.")
    )


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _defects(result: Result) -> Iterator[tuple[str, str]]:
    for finding in result.defects:
        yield f"{finding.path}:{finding.line}: defect [{finding.rule}] {finding.message}", "bold red"
        yield from ((f"    | {line}", "") for line in finding.code.split("\n"))
        yield from _advice(finding)


def _advice(finding: Finding) -> Iterator[tuple[str, str]]:
    yield from ((line, "") for line in (f"    Why: {finding.why}", f"    Fix: {finding.fix}", ""))


def _reviews(result: Result) -> Iterator[tuple[str, str]]:
    by_rule: dict[str, list[Finding]] = {}
    for finding in result.findings:
        if finding.level == "review":
            by_rule.setdefault(finding.rule, []).append(finding)
    for rule, findings in by_rule.items():
        yield f"To review [{rule}]", "bold yellow"
        for each in findings:
            more = f" (and {_count(len(each.also_at), 'other place')})" if each.also_at else ""
            yield f"  {each.path}:{each.line}: {each.dependency}{': ' * bool(each.dependency)}{each.message}{more}", ""
        yield from _advice(findings[0])


def _questions(result: Result) -> Iterator[tuple[str, str]]:
    if result.questions:
        yield "Yours to decide", "bold"
        for each in result.questions:
            more = f" and {len(each.about) - _MOST_NAMED} more" if len(each.about) > _MOST_NAMED else ""
            yield f"  {each.topic.capitalize()} ({', '.join(each.about[:_MOST_NAMED])}{more}): {each.question}", ""
        yield "", ""


def explanation(rule: Rule, standards: Standards, stack: Stack) -> str:
    section = standards.section(rule.section)
    standard = f"Your standards have no section {rule.section!r}."
    if section:
        standard = f"Standard: {section.heading} (from {section.origin})\n\n{indent(section.text, '    ')}"
    parts = [
        f"{rule.name} (check: {rule.check})",
        f"Why: {rule.why}",
        f"Fix: {stack.advice(rule.name, rule.fix)}",
        f"Reported:\n\n{indent(rule.bad, '    ')}",
        f"Not reported:\n\n{indent(rule.good, '    ')}",
        standard,
    ]
    return printable_lines("\n\n".join(parts))


def document(standards: Standards) -> str:
    """The resolved standards as Markdown."""
    parts = []
    for section in standards.sections:
        heading = f"## {section.heading}\n<!-- from {section.origin} -->\n\n" if section.heading else ""
        parts.append(heading + section.text)
    return printable_lines("\n\n".join(parts))
