"""YAML as nodes that know their lines. A Helm template is read with a stand-in for each `{{ ... }}`."""

import re
from collections.abc import Iterator

import yaml

from seawall._check.reading.sources import Unreadable, cause_of

_TEMPLATE = re.compile(r"\{\{[^{}]*\}\}")
TEMPLATED = "TEMPLATED"


def documents_in(text: str) -> list[yaml.Node]:
    plain = _TEMPLATE.sub(lambda match: TEMPLATED + "\n" * match[0].count("\n"), text)
    lines = (line if line.replace(TEMPLATED, "").strip() else "" for line in plain.split("\n"))
    try:
        return list(yaml.compose_all("\n".join(lines), yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError) as error:
        raise Unreadable(cause_of(error)) from error


def nodes_under(roots: list[yaml.Node]) -> Iterator[yaml.Node]:
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if id(node) not in seen:  # Aliases can make a small file an endless tree.
            seen.add(id(node))
            yield node
            pending += node.value if isinstance(node, yaml.SequenceNode) else fields_of(node).values()


def fields_of(node: yaml.Node | None) -> dict[str, yaml.Node]:
    return {text_of(key): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def text_of(node: yaml.Node | None) -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else ""
