"""Makes other people's text fit for a log line: one line, of bounded length, and without secrets.

`describe_error` is the only way in which Seawall turns another library's error into text, whether for a log, an event,
a span or a stored dead letter. Data stores and SDKs quote keys, parameters and rows in their messages, so their errors
are described by type and code, and a message is kept only if it is of a kind that holds no data. Any other message is
kept, with URLs cut to their hosts and with whatever looks like a credential masked.
"""

import re
from collections.abc import Callable
from typing import Any

_LONGEST = 200
_DEEPEST_WRAPPING = 4

# The patterns are left for `re` to compile on first use, which keeps the import quick.
_URL = r"(?i)(?P<scheme>\b[a-z][a-z0-9+.-]{0,30}://)(?P<rest>\S*)"
_HOST = r"(?i)(?:[^/?#]*@)?(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?P<port>:[0-9]+)?(?::|[/?#'\"),][^@]*)?"
_SECRETS = "|".join(
    [
        # requests and urllib3 name a path apart from its host.
        r"(?<=url: )/\S*|\?\S*=\S*",
        # Keys and tokens with a well-known prefix: Stripe, OpenAI, Anthropic, GitHub, Slack, AWS, Google and JWTs.
        r"\b(?:[sr]k[-_]|whsec_|gh[pousr]_|github_pat_|xox[a-z]-|A[KS]IA|AIza|ya29\.|eyJ)[\w*.-]{6,}",
        # A long run of letters and digits, and a number as long as a card's.
        r"\b(?=[A-Za-z]*\d)[A-Za-z0-9]{32,}|\b\d{14,19}\b",
    ]
)
# Everything after one of these labels is dropped, since nothing says where the secret ends.
_AFTER_A_LABEL = (
    r"((?i:(?:password|passwd|pwd|secret|token|(?:api|access|account|private)[-_ ]?key|authorization|cookie|signature)"
    r"['\"]?\s*[=:]\s*|(?:invalid|illegal) header (?:value|part):? |in header value: |\bbearer )"
    # A URL that cannot be parsed is quoted whole, and has no host to be cut to.
    r"|Invalid URL:? |Failed to parse: |contain control characters\. |unknown url type: "
    # Python and Django quote a value that they could not convert.
    r"|with base \d+: |string to float: |isoformat string: |expected a number but got "
    r"|\bBasic (?=[A-Za-z0-9+/]{8,}={0,2}(?:['\"]|$))).+"
)
_FROM_THE_FIRST_QUOTE = r"(?s)(?<!\w)b?['\"`{\[].*"

# The messages with these codes name at most a table, a column, a constraint or a server.
_SQLSTATES_WITHOUT_DATA = ("08", "23", "25", "28", "3D", "40", "42501", "42703", "42P01", "53", "54", "55", "57")
_MYSQL_CODES_WITHOUT_DATA = frozenset(
    {1040, 1044, 1045, 1048, 1049, 1053, 1114, 1146, 1205, 1213, 1290, 1305, 1364, 1406, 1451, 1452, 1792, 1836}
    | {2002, 2003, 2005, 2006, 2013}
)
_REDIS_REPLIES_WITHOUT_DATA = (
    r"(?:WRONGTYPE|OOM|MISCONF|BUSY|BUSYGROUP|NOGROUP|NOREPLICAS|CROSSSLOT|UNBLOCKED)\b"
    r"|unknown command|wrong number of arguments|value is not an? \w+|syntax error|no such key"
)


def printable(text: str) -> str:
    """Escape line breaks and terminal codes, so that the text cannot forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def describe_error(error: BaseException) -> str:
    """The error's type, and as much of its first line as is safe to log or store."""
    try:
        line = _message(error, _DEEPEST_WRAPPING)[: 10 * _LONGEST].strip().partition("\n")[0]
    except Exception:  # its `__str__` failed, or it lacks an attribute that its library's errors have
        line = ""
    line = re.sub(_AFTER_A_LABEL, r"\1...", re.sub(_SECRETS, "...", re.sub(_URL, _origin, line)))
    name = type(error).__name__
    if name == "error":  # as in pycurl, zlib and struct
        name = f"{type(error).__module__}.error"
    return f"{name}: {printable(line[:_LONGEST])}" if line else name


def _message(error: BaseException, depth: int) -> str:
    if (rule := _rule_for(error)) is not None:
        return rule(error)
    # An application often copies another error's text into its own, as in `RuntimeError(f"failed: {error}")`.
    message = str(error)
    inner = error.__cause__ or error.__context__
    if inner is not None and depth and (theirs := str(inner)) != (safe := _message(inner, depth - 1)):
        for copied in filter(None, (repr(inner), theirs, theirs.partition("\n")[0])):
            if copied in message:
                return message.partition(copied)[0] + safe
    return message


def _rule_for(error: BaseException) -> Callable[[Any], str] | None:
    for base in type(error).__mro__:
        package = base.__module__.partition(".")[0]
        if package == "seawall":  # our errors may be a client's too, but the message is ours
            return None
        if rule := _RULES.get(base.__module__) or _RULES.get(package):
            return rule
    return None


def _origin(url: re.Match[str]) -> str:
    """Cut a URL to its host. If an `@` follows, the supposed host may be part of a password, so none is shown."""
    host = re.fullmatch(_HOST, url["rest"])
    closing_quote = url["rest"].rstrip(".,:)")[-1:]
    shown = f"{host['host']}{host['port'] or ''}" if host else "..."
    return url["scheme"] + shown + (closing_quote if closing_quote in ("'", '"') else "")


def _unquoted(text: object) -> str:
    """The text up to its first quote or bracket. A value may hold quotes itself, so its end cannot be found."""
    return re.sub(_FROM_THE_FIRST_QUOTE, "...", str(text)[: 10 * _LONGEST])


def _postgresql(error: Any) -> str:
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    if not state:  # the driver raised it
        return str(error) if type(error).__name__ == "OperationalError" else _unquoted(error)
    # A trigger or a function can RAISE any text under any code.
    source = getattr(getattr(error, "diag", None), "source_function", None) or getattr(
        error, "server_source_function", ""
    )
    return (
        str(error) if state.startswith(_SQLSTATES_WITHOUT_DATA) and source != "exec_stmt_raise" else f"SQLSTATE {state}"
    )


def _mysql(error: Exception) -> str:
    code = error.args[0] if error.args else ""
    if not isinstance(code, int):
        return _unquoted(code)
    return str(error) if code in _MYSQL_CODES_WITHOUT_DATA else f"MySQL error {code}"


def _orm(error: Any) -> str:
    """SQLAlchemy and Django wrap the driver's error, and repeat its text."""
    inner = getattr(error, "orig", None) or error.__cause__
    if inner is None:
        return _unquoted(str(error).partition("Original exception was")[0])
    rule = _rule_for(inner)
    if rule is _orm:  # SQLAlchemy's wrapper for asyncpg
        return _orm(inner)
    if rule is None and not isinstance(inner, OSError) and not type(inner).__module__.startswith("seawall"):
        return f"({type(inner).__name__})"  # a parameter could not be converted
    return f"({type(inner).__name__}) {(rule or str)(inner)}"


def _redis(error: Exception) -> str:
    """A pipeline puts the whole command before the server's message, which may be a script's own or name a key."""
    message = str(error).rpartition(" of pipeline caused error: ")[2].removeprefix("('").removesuffix("',)")
    if type(error).__name__ in ("ResponseError", "NoPermissionError"):
        known = re.match(_REDIS_REPLIES_WITHOUT_DATA, message)
        return known[0] if known else ""
    return _unquoted(message)


def _by_code(error: Any) -> str:
    """For an SDK whose message repeats the server's answer, which may in turn repeat the request."""
    if isinstance(answer := getattr(error, "response", None), dict):  # botocore
        codes = [answer.get("ResponseMetadata", {}).get("HTTPStatusCode"), answer.get("Error", {}).get("Code")]
    else:
        codes = [getattr(error, name, None) for name in ("status_code", "http_status", "smtp_code", "code")]
    words = [f"{code}" for code in codes if isinstance(code, int | str) and re.fullmatch(r"[\w.]{1,60}", f"{code}")]
    if words:
        return " ".join(words)
    return _unquoted(error) if re.search("Connect|Timeout|ServiceRequest", type(error).__name__) else ""


def _command(error: Any) -> str:
    """Its message quotes the command's arguments, where passwords are often given."""
    if hasattr(error, "returncode"):
        return f"exit status {error.returncode}"
    return f"after {error.timeout} s" if hasattr(error, "timeout") else str(error)


def _grpc(error: Any) -> str:
    return str(error.code().name)


# By the module or the package that defines the error's class, or one of its bases.
_RULES: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("psycopg", "psycopg2", "asyncpg"), _postgresql),
    **dict.fromkeys(("pymysql", "MySQLdb", "asyncmy"), _mysql),
    **dict.fromkeys(("sqlalchemy", "django.db.utils"), _orm),
    **dict.fromkeys(("sqlite3", "kombu", "pydantic_core", "jsonschema"), _unquoted),
    **dict.fromkeys(("redis", "valkey"), _redis),
    **dict.fromkeys(("openai", "anthropic", "stripe", "botocore", "azure", "google", "smtplib"), _by_code),
    **dict.fromkeys(("pymongo", "bson", "elasticsearch", "elastic_transport"), _by_code),
    "grpc": _grpc,
    "subprocess": _command,
    "django.core.exceptions": lambda error: _by_code(error) if hasattr(error, "messages") else str(error),
}
