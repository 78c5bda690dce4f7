"""Tells from its URL that a request asks its server to wait. Until it is answered, it looks just like a hang."""

import re

# As Consul, etcd, Kubernetes, CouchDB, Docker, Matrix and Telegram ask.
_PARAMETER = re.compile(r"(?i)(?:^|&)(?:[\w-]*(?:wait|timeout|poll)|watch|follow|block|feed=(?!normal))")
_SEGMENT = re.compile(r"(?i)/(?:(?:long[-_]?)?poll(?:ing)?|wait|watch|subscribe|stream|sse)(?:[/.]|$)")


def is_announced_by(target: str) -> bool:
    path, _, query = target.partition("?")
    return bool(_SEGMENT.search(path) or _PARAMETER.search(query))
