"""The table in `data/libraries.toml`, and look-ups in it."""

import math
import re
import sys
import tomllib
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from typing import Any, Literal

from packaging.version import Version

_NOTHING = "(?!)"
VERBS = ("get", "post", "put", "patch", "delete", "head", "options")


@dataclass(frozen=True, eq=False)
class Library:
    name: str
    kind: str
    modules: list[str]
    """Its import names. Any exception from one of them is a remote failure."""
    client: str = _NOTHING
    calls: str = _NOTHING
    """The calls that leave the process."""
    methods: list[str] = field(default_factory=list)
    """Names distinctive enough to count on an unknown object, in a project that imports the library."""
    receivers: str = ""
    """If the names are common ones, what that object must be called."""
    set_on: Literal["client", "call", "either", "setter", "settings", "unknown"] = "client"
    """Where a timeout is given."""
    timeout_options: list[str] = field(default_factory=lambda: ["timeout"])
    timeout_position: int | None = None
    holders: list[str] = field(default_factory=list)
    """Arguments that hold further options; `*` is any positional one."""
    default_timeout: float = math.inf
    bounded_by: str = ""
    """Text anywhere in the project that sets a timeout for every call."""
    maybe_bounded_by: str = ""
    configured_by: str = ""
    """Text which shows that the project's settings for this library were among the files read."""
    local: str = ""
    """Text in a client's arguments which shows that it waits for no server."""
    retries: int = 0
    retry_options: list[str] = field(default_factory=list)
    attempt_options: list[str] = field(default_factory=list)
    """Keys inside a retry option that count the first attempt too."""
    retries_in: str = ""
    """The argument that holds `retry_options`, for a client that retries only when asked."""
    raises_os_error: bool = False
    writes: str = _NOTHING
    """Methods whose repeat has a second effect."""
    changes: str = _NOTHING
    """Methods that change a customer's billing. A repeat is harmless, but a loss is not."""
    pays: str = _NOTHING
    """Methods that move money."""
    publishes: str = _NOTHING
    receives: str = _NOTHING
    reports_later: bool = False
    """A failed write is reported in its result, a future or a callback, and is not raised."""
    shares_pool: bool = False
    """One client has one limit on connections for all hosts."""
    protected: bool = False
    guessed: bool = False
    """It is not in the table; it only looks like a client."""
    package: str = ""
    since: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The keys that changed, by the first version of `package` that has the change."""

    @property
    def is_patched(self) -> bool:
        """Whether `seawall run` limits its calls. It cannot reach one that waits outside Python's own sockets."""
        reached = self.kind in ("http", "api", "model", "mail", "cache") or self.name == "SQLAlchemy"
        return reached and not self.protected and self.name not in ("Tornado", "Google Cloud", "aiosmtplib")

    @cached_property
    def call_pattern(self) -> re.Pattern[str]:
        return re.compile(self.calls.replace("@", rf"(?:{self.client})\(\)").replace("VERB", "|".join(VERBS)))

    def at(self, version: Version | None) -> "Library":
        library = self
        for first, changes in self.since.items():
            if version and version >= Version(first):
                library = replace(library, **changes)
        return library


@cache
def table() -> dict[str, Any]:
    return tomllib.loads((files("seawall._check") / "data" / "libraries.toml").read_text(encoding="utf-8"))


@cache
def libraries() -> list[Library]:
    return [Library(**entry) for entry in table()["library"]]


@cache
def import_names() -> frozenset[str]:
    clients = {module.partition(".")[0] for library in libraries() for module in library.modules}
    return frozenset(clients | {"tenacity", "backoff", "stamina", "retrying", "fastapi", "flask"})


def library_of(path: str) -> tuple[Library, bool] | None:
    """The library that has this call, and whether the call makes a client."""
    return _library_of(path) if path.partition(".")[0] in import_names() or "_grpc." in path else None


@lru_cache(maxsize=20_000)
def _library_of(path: str) -> tuple[Library, bool] | None:
    for library in libraries():
        if re.fullmatch(library.client, path):
            return library, True
        if library.call_pattern.fullmatch(path):
            return library, False
    return None


INJECTED_HTTP = Library("an HTTP client", "http", [], set_on="unknown")
"""For an object that was made out of sight and is used as HTTP clients are."""

IMPLIED = {
    kind: Library(name, kind, [], set_on="unknown", writes=".*", raises_os_error=kind != "api")
    for kind, name in (("mail", "a mailer"), ("http", "an HTTP client"), ("api", "an SDK"))
}
"""For a `send` that cannot be followed, by the kind of library whose error is caught around it."""


@cache
def unlisted_library(module: str) -> Library | None:
    if module in import_names() or not is_third_party(f"{module}."):
        return None
    names = table()["names"]
    return Library(module, "api", [], set_on="unknown", guessed=True, writes=names["writes"], pays=names["payments"])


def is_remote_error_of(module: str, error: str) -> bool:
    """Whether an unlisted SDK's error is named like a remote failure, or is the base of all its errors."""
    if not error.startswith(f"{module}.") or is_one_of("ordinary_errors", error):
        return False
    return is_one_of("remote_errors", error) or is_base_error(error)


def is_base_error(error: str) -> bool:
    """As `zenpy.lib.exception.ZenpyException` is: it is named after its package."""
    module, name = error.partition(".")[0].replace("_", "").lower(), error.rpartition(".")[2].lower()
    return "." in error and name in (f"{module}error", f"{module}exception")


def is_third_party(path: str) -> bool:
    """Whether this is in a package that may talk to a server, for all that is known of it."""
    module, dot, _ = path.partition(".")
    return bool(dot) and module not in sys.stdlib_module_names and not is_one_of("not_sdks", module)


@lru_cache(maxsize=20_000)
def raiser_of(error: str) -> Library | None:
    """The library whose remote failure this exception type is."""
    if is_one_of("ordinary_errors", error) and not is_one_of("status_errors", error):
        return None
    clients = (each for each in libraries() if not each.methods or each.client != _NOTHING)
    return next((each for each in clients if any(error.startswith(f"{m}.") for m in each.modules)), None)


@lru_cache(maxsize=20_000)
def is_one_of(group: str, path: str) -> bool:
    return re.fullmatch(table()["names"][group], path) is not None
