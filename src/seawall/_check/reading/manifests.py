"""The liveness and readiness probes in Kubernetes manifests and Helm templates."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from seawall._check.reading.yaml_nodes import documents_in, fields_of, nodes_under, text_of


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
    found = []
    for fields in map(fields_of, nodes_under(documents_in(text))):
        probes = [_probe(fields.get(key)) for key in ("livenessProbe", "readinessProbe")]
        if any(probes):
            found.append(Container(file, text_of(fields.get("name")) or "container", *probes))
    return found


def _probe(node: yaml.Node | None) -> Probe | None:
    own = fields_of(node)
    for kind, action in {**fields_of(own.get("<<")), **own}.items():
        if node and kind in ("httpGet", "grpc", "exec", "tcpSocket"):
            fields = fields_of(action)
            path = text_of(fields.get("path")) or "/" if kind == "httpGet" else ""
            detail = [text_of(fields.get(key)) for key in ("port", "service")]
            command = [text_of(part) for part in nodes_under([fields["command"]])] if "command" in fields else []
            return Probe(node.start_mark.line + 1, path, (kind, path, *detail, *command))
    return None
