"""A rule's explanation, and the standards as one document."""

from textwrap import indent

from seawall._check.masking import masked
from seawall._check.reports.notices import printable_lines
from seawall._check.rules.contract import Rule
from seawall._check.stack import Stack
from seawall._check.standards import Standards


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
    return printable_lines(masked("\n\n".join(parts)))


def document(standards: Standards) -> str:
    """The resolved standards as Markdown."""
    parts = []
    for section in standards.sections:
        heading = f"## {section.heading}\n<!-- from {section.origin} -->\n\n" if section.heading else ""
        parts.append(heading + section.text)
    parts.append(f"<!-- The numbers in force. {standards.numbers.describe()} -->")
    return printable_lines(masked("\n\n".join(parts)))
