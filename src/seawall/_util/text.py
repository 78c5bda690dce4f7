"""Other people's text, made fit for a log line: one line, of bounded length, without the secrets that URLs carry."""

import re

_LONGEST = 200
# Left for `re` to compile on first use, which keeps the import quick.
_URL = r"(?i)(?P<scheme>\b[a-z][a-z0-9+.-]{0,30}://)(?P<rest>\S*)"
_HOST = r"(?i)(?:[^/?#]*@)?(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?P<port>:[0-9]+)?(?::|[/?#'\"),][^@]*)?"
# requests and urllib3 name a path apart from its host.
_PATH_OR_QUERY = r"(?<=url: )/\S*|\?\S*=\S*"


def printable(text: str) -> str:
    """Escape line breaks and terminal codes, so that the text cannot forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe_error(error: BaseException) -> str:
    """The error's type and first line, with each URL cut to its host."""
    try:
        message = str(error)
    except Exception:
        message = ""
    line = message[: 10 * _LONGEST].strip().partition("\n")[0]
    line = re.sub(_PATH_OR_QUERY, "...", re.sub(_URL, _origin, line))
    return f"{type(error).__name__}: {printable(line[:_LONGEST])}" if line else type(error).__name__


def _origin(url: re.Match[str]) -> str:
    """With an `@` further on, the host cannot be told from a piece of a password, so none is shown."""
    host = re.fullmatch(_HOST, url["rest"])
    closing_quote = url["rest"].rstrip(".,:)")[-1:]
    shown = f"{host['host']}{host['port'] or ''}" if host else "..."
    return url["scheme"] + shown + (closing_quote if closing_quote in ("'", '"') else "")


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
