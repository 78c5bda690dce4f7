"""Retries that a proxy makes for the application: Istio, Envoy, the Gateway API and nginx."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from seawall._check.reading.yaml_nodes import documents_in, fields_of, nodes_under, text_of

_IN_YAML = re.compile(r"VirtualService|HTTPRoute|retry_on|retryOn|proxy-next-upstream")
_ANNOTATION = "nginx.ingress.kubernetes.io/proxy-next-upstream"
_NGINX_PARTS = re.compile(r"#.*|[{};]|[^#{};]+")
_MOST_HOSTS = 50


@dataclass(frozen=True)
class MeshRetry:
    file: Path
    line: int
    tool: str
    hosts: tuple[str, ...]
    """The services whose requests are sent again, each by the first part of its name."""
    resends_posts: bool = False
    """It was told to send again a POST that may have arrived."""


def mesh_retries_in_yaml(file: Path, text: str) -> Iterator[MeshRetry]:
    for document in documents_in(text) if _IN_YAML.search(text) else ():
        top = fields_of(document)
        kind, notes = text_of(top.get("kind")), fields_of(fields_of(top.get("metadata")).get("annotations"))
        tries = notes.get(f"{_ANNOTATION}-tries")
        if (asked := notes.get(_ANNOTATION) or tries) and text_of(asked) != "off" and text_of(tries) != "1":
            backends = [fields_of(each).get("service") for each in nodes_under([document])]
            hosts = _hosts([fields_of(backend).get("name") for backend in backends])
            yield MeshRetry(file, _line(asked), "nginx", hosts, "non_idempotent" in text_of(asked))
        for node in nodes_under([document]):
            own = fields_of(node)
            if kind == "VirtualService" and (count := _count(own.get("retries"), "attempts")):
                named = [*_values(node, "host"), *getattr(fields_of(top.get("spec")).get("hosts"), "value", ())]
                yield MeshRetry(file, _line(count), "Istio", _hosts(named))
            elif kind == "HTTPRoute" and (count := _count(own.get("retry"), "attempts")):
                yield MeshRetry(file, _line(count), "the gateway", _hosts(_values(own.get("backendRefs"), "name")))
            elif (policy := own.get("retry_policy") or own.get("retryPolicy")) and _envoy_retries(policy):
                clusters = _values(node, "cluster")
                names = set(map(text_of, clusters))
                described = [n for n in nodes_under([document]) if text_of(fields_of(n).get("name")) in names]
                addresses = [address for each in described for address in _values(each, "address")]
                yield MeshRetry(file, _line(policy), "Envoy", _hosts([*clusters, *addresses]))


def _count(policy: yaml.Node | None, key: str) -> yaml.Node | None:
    count = fields_of(policy).get(key)
    return count if text_of(count) not in ("", "0") else None


def _envoy_retries(policy: yaml.Node) -> bool:
    own = fields_of(policy)
    count = text_of(own.get("num_retries") or own.get("numRetries"))
    return ("retry_on" in own or "retryOn" in own) and count != "0"


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _values(root: yaml.Node | None, key: str) -> list[yaml.Node | None]:
    return [fields_of(node).get(key) for node in nodes_under([root])] if root else []


def _hosts(nodes: list[yaml.Node | None]) -> tuple[str, ...]:
    return _short([text_of(node) for node in nodes])


def _short(addresses: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(service_name, addresses))))[:_MOST_HOSTS]


def service_name(address: str) -> str:
    """`stock` for `http://stock.shop.svc:8000/items`, and nothing for a number or a wildcard."""
    name = re.match(r"(?:\w+://)?(?:(?:www|api)\.(?=[\w-]+\.\w+(?:[:/]|$)))?([A-Za-z][\w-]*)", address)
    return name[1].lower().replace("_", "-") if name else ""


@dataclass
class _Block:
    """A pair of braces in nginx's configuration."""

    heading: list[str]
    settings: dict[str, tuple[int, list[str]]]
    """Its own directives, each with its line and its arguments."""
    outer: "_Block | None" = None
    servers: list[str] = field(default_factory=list)

    def setting(self, name: str) -> tuple[int, list[str]]:
        block: _Block | None = self
        while block and name not in block.settings:
            block = block.outer
        return block.settings[name] if block else (0, [])


def mesh_retries_in_nginx(file: Path, text: str) -> Iterator[MeshRetry]:
    """Only retries that the file asks for count, since nginx's default needs a second server to have any effect."""
    blocks = _nginx_blocks(text) if "_next_upstream" in text else []
    upstreams = {each.heading[-1]: each.servers for each in blocks if each.heading[:1] == ["upstream"]}
    for block in blocks:
        for protocol in ("proxy", "uwsgi", "grpc", "fastcgi"):
            _, target = block.settings.get(f"{protocol}_pass", (0, []))
            line, conditions = block.setting(f"{protocol}_next_upstream")
            other_line, tries = block.setting(f"{protocol}_next_upstream_tries")
            if target and (conditions or tries) and conditions != ["off"] and tries != ["1"]:
                servers = upstreams.get(target[0].rpartition("://")[2].partition("/")[0], [])
                hosts = _short([target[0], *servers])
                yield MeshRetry(file, line or other_line, "nginx", hosts, "non_idempotent" in conditions)


def _nginx_blocks(text: str) -> list[_Block]:
    block = _Block([], {})
    blocks, line = [block], 1
    words: list[str] = []
    for part in _NGINX_PARTS.findall(text):
        if part == "{":
            blocks.append(block := _Block(words, {}, block))
        elif part == "}":
            block = block.outer or block
        elif part == ";" and words:
            block.settings[words[0]] = (line, words[1:])
            block.servers += words[1:2] if words[0] == "server" else []
        if not part.startswith("#"):
            words = [] if part in "{};" else words + part.split()
        line += part.count("\n")
    return blocks
