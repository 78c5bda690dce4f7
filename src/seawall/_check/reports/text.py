"""The report that a person reads. It leads with the most harmful root causes, and stays within about two screens."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from seawall._check.quoting import hunks, outdented
from seawall._check.ranking import groups, harm
from seawall._check.reports.notices import printable
from seawall._check.result import Finding, Patch, Result, shown, summed_up

Line = tuple[str, str]
"""A text and its style."""

_STYLES = {"pass": "green", "fail": "bold red", "needs review": "yellow", "not applicable": "dim"}
_DIFF_STYLES = {"+": "green", "-": "red"}
_CONTEXTS = {"request": "on a request's path", "task": "in a task", "script": "in a script"}
_EFFECTS = {"payment": "moves money", "write": "writes"}
_SCREEN_WIDTH, _TWO_SCREENS, _ROWS_FOR_GROUPS = 120, 100, 68
_MOST_OF_ONE_RULE, _MOST_NAMED, _MOST_CODE = 3, 3, 6
_BLANK: Line = ("", "")


def print_result(result: Result, console: Console, everything: bool = False) -> None:
    if result.passes and not everything:
        _print([_passing(result)], console)
        return
    ranked = groups(result.defects)
    lines = [line for group in ranked for line in _group(group, everything)]
    lines += [*_reviews(result, everything), *_questions(result, everything)]
    skipped = [(f"Skipped {each.path}: {each.reason}", "yellow") for each in result.skipped]
    table_rows = 2 * len(result.dependencies) + len(result.checklist)
    if everything or _rows([*lines, *skipped]) + table_rows <= _TWO_SCREENS:
        _print(lines, console)
        _print_tables(result, console)
    else:
        _print(_shortened(result, ranked), console)
        if len(skipped) > _MOST_NAMED:
            skipped[_MOST_NAMED:] = [(f"Skipped {_count(len(skipped) - _MOST_NAMED, 'more file')}.", "yellow")]
    _print([*skipped, *_totals(result, len(ranked)), *([_passing(result)] if result.passes else [])], console)


def print_patches(patches: Iterable[Patch], console: Console) -> None:
    for patch in patches:
        for first, lines in hunks(patch.file, patch.edits):
            heading = (f"{shown(patch.file.path)}:{first}", "bold")
            _print([heading, *((line, _DIFF_STYLES.get(line[0], "")) for line in lines), _BLANK], console)


def _print(lines: Iterable[Line], console: Console) -> None:
    console.print(Segments(Segment(f"{printable(line)}\n", Style.parse(style)) for line, style in lines), crop=False)


def _rows(lines: Iterable[Line]) -> int:
    return sum(1 + len(text) // _SCREEN_WIDTH for text, _ in lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _some(names: Iterable[str], everything: bool = False) -> str:
    distinct = list(dict.fromkeys(names))
    if everything or len(distinct) <= _MOST_NAMED:
        return ", ".join(distinct)
    return f"{', '.join(distinct[:_MOST_NAMED])} and {len(distinct) - _MOST_NAMED} more"


def _place(finding: Finding) -> str:
    return f"{finding.path}:{finding.line}"


def _group(group: list[Finding], everything: bool) -> Iterator[Line]:
    worst, cause = group[0], group[0].cause
    stakes = ", ".join(filter(None, (_EFFECTS.get(worst.effect), _CONTEXTS.get(worst.context))))
    yield f"{_place(worst)}: defect [{worst.rule}] {worst.message}{f' ({stakes})' * bool(stakes)}", "bold red"
    code = worst.code.split("\n")
    yield from ((f"    | {line}", "") for line in (code if everything or not worst.suggestion else code[:1]))
    if len(group) > 1:
        yield f"    Cause: {cause.label} ({cause.path}:{cause.line}), shared by {len(group)} places.", ""
        if everything:
            yield from ((f"      {_place(each)}: {each.message}", "") for each in group[1:])
        else:
            yield f"    Also at: {_some(map(_place, group[1:]))}", ""
    yield from _advice(worst)
    change = worst.suggestion.splitlines()
    if not everything and any(line[0] == "-" for line in change):
        change = outdented([line for line in change if line[0] != " "][:_MOST_CODE])
    yield from ((f"    {line[0]} {line[1:]}", _DIFF_STYLES.get(line[0], "")) for line in change)
    yield _BLANK


def _advice(finding: Finding) -> Iterator[Line]:
    yield f"    Why: {finding.why}", ""
    yield f"    Fix{' (--fix does it)' * finding.fixable}: {finding.fix}", ""


def _by_rule(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    found: dict[str, list[Finding]] = {}
    for finding in sorted(findings, key=harm, reverse=True):
        found.setdefault(finding.rule, []).append(finding)
    return found


def _reviews(result: Result, everything: bool) -> Iterator[Line]:
    for rule, findings in _by_rule(each for each in summed_up(result.findings) if each.level == "review").items():
        yield f"To review [{rule}]", "bold yellow"
        for each in findings:
            more = f" (also at {_some(each.also_at, everything)})" if each.also_at else ""
            yield f"  {_place(each)}: {each.dependency}{': ' * bool(each.dependency)}{each.message}{more}", ""
        yield from (*_advice(findings[0]), _BLANK)


def _questions(result: Result, everything: bool) -> Iterator[Line]:
    if result.questions:
        yield "Yours to decide", "bold"
        for each in result.questions:
            yield f"  {each.topic.capitalize()} ({_some(each.about, everything)}): {each.question}", ""
        yield _BLANK


def _shortened(result: Result, ranked: list[list[Finding]]) -> list[Line]:
    """The worst groups in full, and a line for each rule that has more. No one rule fills the screen."""
    lines: list[Line] = []
    rest: list[Finding] = []
    listed: Counter[str] = Counter()
    is_full = False
    for group in ranked:
        block, worst = list(_group(group, everything=False)), group[0]
        is_full = is_full or (bool(lines) and _rows([*lines, *block]) > _ROWS_FOR_GROUPS)
        if is_full or (listed[worst.rule] >= _MOST_OF_ONE_RULE and worst.effect != "payment"):
            rest += group
        else:
            lines += block
            listed[worst.rule] += 1
    reviews = [each for each in result.findings if each.level == "review"]
    for heading, style, findings in (("More defects", "bold red", rest), ("To review", "bold yellow", reviews)):
        rows = [
            (f"  {len(found):>4} [{rule}] {_place(found[0])}{f' and {len(found) - 1} more' * (len(found) > 1)}", "")
            for rule, found in _by_rule(findings).items()
        ]
        lines += [(heading, style), *rows, _BLANK] if rows else []
    statuses = Counter[str](check.status for check in result.checklist)
    lines.append((f"Checks: {', '.join(f'{statuses[each]} {each}' for each in _STYLES if statuses[each])}.", ""))
    return [*lines, ("Add --all to see every finding, each dependency's protection and the open questions.", "")]


def _totals(result: Result, causes: int) -> Iterator[Line]:
    defects, reviews = len(result.defects), len(result.findings) - len(result.defects)
    shared = f" The defects form {_count(causes, 'group')}." if causes < defects else ""
    yield f"{_count(defects, 'defect')} and {_count(reviews, 'review')} in {_count(result.files, 'file')}.{shared}", ""
    if fixable := sum(each.fixable for each in result.defects):
        yield f"--fix mends {fixable}; --preview shows how.", ""


def _passing(result: Result) -> Line:
    """Dependencies that have the same protection are named together."""
    names: dict[str, list[str]] = {}
    for each in result.dependencies:
        protection = f"timeout {each.timeout}; retry {each.retry}; breaker {each.breaker}; fallback {each.fallback}"
        names.setdefault(protection, []).append(each.name)
    stated = " ".join(f"{', '.join(named)}: {protection}." for protection, named in names.items())
    stated = stated or "no call that leaves the process was seen, and so no timeout, retry, breaker or fallback."
    accepted = sum(check.accepted for check in result.checklist)
    return f"Passes resilience: {stated}{f' Accepted by a comment: {accepted}.' * bool(accepted)}", "green"


def _print_tables(result: Result, console: Console) -> None:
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


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table
