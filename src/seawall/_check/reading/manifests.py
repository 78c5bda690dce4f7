"""The liveness and readiness probes in Kubernetes manifests and Helm templates."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from seawall._check.reading.sources import Unreadable, cause_of

_TEMPLATE = re.compile(r"\{\{[^{}]*\}\}")
TEMPLATED = "TEMPLATED"


@dataclass(frozen=True)
class Probe:
    line: int
    path: str
    """The HTTP path, or empty for another kind of probe."""
    target: tuple[str, ...]


@dataclass(frozen=True)
class Container:
    file: Path
    name: str
    liveness: Probe | None
    readiness: Probe | None


def containers_in(file: Path, text: str) -> list[Container]:
    if "livenessProbe" not in text and "readinessProbe" not in text:
        return []
    plain = _TEMPLATE.sub(lambda match: TEMPLATED + "\n" * match[0].count("\n"), text)
    lines = (line if line.replace(TEMPLATED, "").strip() else "" for line in plain.split("\n"))
    try:
        documents = list(yaml.compose_all("\n".join(lines), yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError) as error:
        raise Unreadable(cause_of(error)) from error
    found = []
    for fields in map(_fields, _nodes(documents)):
        probes = [_probe(fields.get(key)) for key in ("livenessProbe", "readinessProbe")]
        if any(probes):
            found.append(Container(file, _text(fields.get("name")) or "container", *probes))
    return found


def _nodes(roots: list[yaml.Node]) -> Iterator[yaml.Node]:
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if id(node) not in seen:  # Aliases can make a small file an endless tree.
            seen.add(id(node))
            yield node
            pending += node.value if isinstance(node, yaml.SequenceNode) else _fields(node).values()


def _fields(node: yaml.Node | None) -> dict[str, yaml.Node]:
    return {_text(key): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _text(node: yaml.Node | None) -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else ""


def _probe(node: yaml.Node | None) -> Probe | None:
    own = _fields(node)
    for kind, action in {**_fields(own.get("<<")), **own}.items():
        if node and kind in ("httpGet", "grpc", "exec", "tcpSocket"):
            fields = _fields(action)
            path = _text(fields.get("path")) or "/" if kind == "httpGet" else ""
            detail = [_text(fields.get(key)) for key in ("port", "service")]
            command = [_text(part) for part in _nodes([fields["command"]])] if "command" in fields else []
            return Probe(node.start_mark.line + 1, path, (kind, path, *detail, *command))
    return None
