"""Reports end up in build logs, so the code that they quote loses what looks like a secret."""

import re

_NAME = r"(?:pass(?:word|wd|phrase)|pwd|secret\w{0,20}|token|(?:api|access|private).?key|signature)"
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"""(://)[^/\s"']+(?=@)""",
        rf"""({_NAME}["']?\s{{0,20}}[=:]\s{{0,20}}[rb]?["'])[^"'{{}}]+""",
        rf"""([?&;](?:\w{{0,20}}{_NAME}|key|sig)=|["'][^"']{{0,200}}\bpassword=)[^"'{{}}\s&]+""",
        r"""((?:bearer|["']basic|["']token) )[^"'{}\s]+""",
        r"""((?:auth(?:=\w{0,20})?|login|credentials)\([^(),]{1,80},\s?["'])[^"']+""",
        r"""(/)(?=[a-z]{0,40}\d)[a-z\d]{20,}""",  # A webhook's address is its secret.
    )
]


def masked(line: str) -> str:
    for pattern in _SECRETS:
        line = pattern.sub(r"\1***", line)
    return line
