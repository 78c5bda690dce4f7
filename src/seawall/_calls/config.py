"""Settings without a deploy: the file that SEAWALL_CONFIG names overrides the code, and variables override the file.

A misspelt setting that is silently ignored is worse than none, so all of them are checked before any is used.
"""

import dataclasses
import difflib
import functools
import logging
import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from seawall._calls.errors import ConfigError
from seawall._calls.rate_limiter.limiter import at_rates
from seawall._policies.breaker import Breaker
from seawall._policies.bulkhead import Bulkhead
from seawall._policies.rate_limit.rates import RateLimit
from seawall._policies.retry import Retry
from seawall._policies.trips import Consecutive, FailureCount, FailureRate
from seawall._util import events, validation
from seawall._util.durations import parse_duration

Variables = tuple[tuple[str, str], ...]

_LARGEST_FILE = 1024 * 1024
_PARTS: dict[str, Callable[..., Any]] = {"retry": Retry, "breaker": Breaker, "bulkhead": Bulkhead}
_WORDS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False, "none": False}
_NAME_LOOKS_MISSPELT = 0.82


class ConfigEntry(NamedTuple):
    dependency: str
    key: str
    value: Any
    source: str


def _word(value: object) -> object:
    return _WORDS.get(word := value.strip().lower(), word) if isinstance(value, str) else value


def _number(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}(\.[0-9]+)?", value.strip()):
        return float(value) if "." in value else int(value)
    return _word(value)


def _or_off(value: object) -> object:
    return None if (word := _word(value)) is False else word


def _duration(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) and _word(value) != "auto" else _word(value)


def _trip(value: object) -> object:
    if not isinstance(value, dict):
        return _word(value)
    fields = {name.lower(): _duration(each) if name.lower() == "window" else each for name, each in value.items()}
    if set(fields) == {"consecutive"}:
        return Consecutive(validation.count("consecutive", fields["consecutive"]))
    for kind, needed in ((FailureRate, "rate"), (FailureCount, "failures")):
        if needed in fields and set(fields) <= {field.name for field in dataclasses.fields(kind)}:
            return kind(**fields)  # type: ignore[arg-type]
    raise ValueError(
        'write "auto", {consecutive = 5}, {failures = 5, window = 30} or {rate = 0.5, min_calls = 20, window = 10}'
    )


def _rates(value: object) -> object:
    if _word(value) is False:
        return None
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ValueError('write "100/minute", a list of such limits, or false')
    return [RateLimit(text) for text in texts]


def _statuses(value: object) -> object:
    statuses = value if isinstance(value, list) else [value]
    if not all(type(status) is int and 400 <= status <= 599 for status in statuses):
        raise ValueError("write a list of HTTP statuses from 400 to 599")
    return tuple(statuses)


def _switch(value: object) -> bool:
    if not isinstance(word := _word(value), int) or word not in (0, 1):
        raise ValueError(f"write true or false, not {value!r}")
    return bool(word)


# How each setting's value is read. The parts check their own fields.
_READERS: dict[str, Callable[[Any], Any]] = {
    "timeout": lambda value: validation.seconds("it", _duration(value)),
    "total_timeout": lambda value: "auto" if _word(value) == "auto" else validation.seconds("it", _duration(value)),
    "observe_only": _switch,
    "hedge": _switch,
    "rate_limit": _rates,
    "transient": _statuses,
    "retry": _switch,
    "retry.attempts": _number,
    "retry.base": _duration,
    "retry.cap": _duration,
    "retry.jitter": _or_off,
    "retry.budget": lambda value: _or_off(_number(value)),
    "breaker": _switch,
    "breaker.trip": _trip,
    "breaker.open_for": _duration,
    "breaker.probes": _number,
    "breaker.wait": lambda value: 0 if _word(value) is False else _duration(value),
    "bulkhead": _switch,
    "bulkhead.limit": _number,
    "bulkhead.queue": lambda value: _or_off(_number(value)),
    "bulkhead.max_wait": _duration,
}


def comparable(name: str) -> str:
    """A dependency's name as it stands in a variable's, which is how names are matched."""
    return re.sub(r"[\W_]+", "_", name).strip("_").upper()


@functools.lru_cache(maxsize=8)
def entries(path: str, variables: Variables) -> tuple[ConfigEntry, ...]:
    """Every setting, checked, weakest first. The file is read once: a later edit cannot fail a running service."""
    return tuple(_checked(entry) for entry in (*_from_file(path), *_from_variables(variables)))


def configure(name: str, arguments: dict[str, Any], path: str, variables: Variables) -> dict[str, str]:
    """Change a dependency's `arguments` as its entries say. Returns where each changed setting came from."""
    _refuse_single_underscores(name, variables)
    every = entries(path, variables)
    own = [entry for entry in every if comparable(entry.dependency) == comparable(name)]
    if not own:
        _warn_of_near_misses(name, every)
    sources: dict[str, str] = {}
    for _, key, value, source in own:
        part, _, field = key.partition(".")
        if part not in _PARTS:
            try:
                arguments[key] = _merged(key, arguments[key], value)
            except ValueError as error:
                raise ConfigError(f"{source}: {name}: {key} is wrong: {error}") from None
        elif field:
            arguments[part] = dataclasses.replace(arguments[part] or _PARTS[part](), **{field: value})
        else:
            arguments[part] = (arguments[part] or _PARTS[part]()) if value else None
        sources[key] = source
    return sources


def _merged(key: str, in_code: Any, value: Any) -> Any:
    """What a file cannot say is kept from the code: exception types, and a limiter's algorithm, burst and store."""
    if key == "transient":
        return (*(item for item in in_code if isinstance(item, type)), *value)
    if key == "rate_limit" and value is not None and in_code is not None:
        return at_rates(in_code, value)
    return value


def _checked(entry: ConfigEntry) -> ConfigEntry:
    where = f"{entry.source}: {entry.dependency}"
    if entry.key not in _READERS:
        raise ConfigError(f"{where} has no setting {entry.key!r}. Did you mean {_nearest(entry.key)!r}?")
    part, _, field = entry.key.partition(".")
    try:
        value = _READERS[entry.key](entry.value)
        if field:
            _PARTS[part](**{field: value})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{where}: {entry.key} is wrong: {error}") from None
    return entry._replace(value=value)


def _nearest(key: str) -> str:
    # A field that lacks its part, such as `attempts`, is nearer to that field than to any whole name.
    fields = {name.rpartition(".")[2]: name for name in _READERS}
    spellings = {**fields, **{name: name for name in _READERS}}
    return spellings[difflib.get_close_matches(key, spellings, n=1, cutoff=0)[0]]


def _read(path: str) -> dict[str, Any]:
    cannot_be_read = f"SEAWALL_CONFIG names {path}, which cannot be read"
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MiB")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise ConfigError(f"SEAWALL_CONFIG names {path}, which is not UTF-8: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{cannot_be_read}: {error}{_look_alike(text, error)}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{cannot_be_read}: {error}") from None


def _look_alike(text: str, error: tomllib.TOMLDecodeError) -> str:
    """A no-break space or a curly quote, pasted from a chat, leaves a line that looks right."""
    if not (place := re.search(r"line (\d+), column (\d+)\)$", str(error))):
        return ""
    character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    return "" if character.isascii() else f", where it has a {unicodedata.name(character, ascii(character))}"


def _from_file(path: str) -> Iterator[ConfigEntry]:
    seen: set[tuple[str, str]] = set()
    for section, tables in _read(path).items() if path else ():
        if section.lower() != "dependencies" or not isinstance(tables, dict):
            raise ConfigError(f"{path}: {section!r} is not known here. Did you mean a table [dependencies.NAME]?")
        for name, table in tables.items():
            if not isinstance(table, dict):
                raise ConfigError(f"{path}: {name!r} belongs in a dependency's table, [dependencies.NAME]")
            for key, value in _flat(table):
                if (comparable(name), key) in seen:
                    raise ConfigError(f"{path}: {name}: {key} is set twice")
                seen.add((comparable(name), key))
                yield ConfigEntry(name, key, value, path)


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = prefix + name.lower().replace("-", "_")
        if isinstance(value, dict) and key in _PARTS:
            yield from _flat(value, f"{key}.")
        else:
            yield key, value


def _from_variables(variables: Variables) -> Iterator[ConfigEntry]:
    # A part's switch comes after its fields, so that `RETRY=off` is not undone by a `RETRY__ATTEMPTS` beside it.
    for variable, text in sorted(variables, key=lambda pair: -pair[0].count("__")):
        name, *path = variable[len("SEAWALL_") :].split("__")
        if not path or not text.strip():  # deployment templates write "not set" as empty
            continue
        try:
            value = tomllib.loads(f"value = {text.strip()}")["value"]
        except (ValueError, RecursionError):
            value = text
        yield ConfigEntry(name.lower(), ".".join(path).lower(), value, variable)


def _refuse_single_underscores(name: str, variables: Variables) -> None:
    for variable, _ in variables:
        for key in _READERS if "__" not in variable else ():
            right = f"SEAWALL_{comparable(name)}__{key.replace('.', '__').upper()}"
            if variable.upper() == comparable(right):
                raise ConfigError(f"{variable} is not a setting. Did you mean {right}?")


def _warn_of_near_misses(name: str, every: tuple[ConfigEntry, ...]) -> None:
    # Only a warning: one file may serve many services, and two dependencies may have like names.
    known = {comparable(entry.dependency): entry for entry in every}
    for near in difflib.get_close_matches(comparable(name), known, n=1, cutoff=_NAME_LOOKS_MISSPELT):
        entry = known[near]
        message = f"{name}: nothing is set for it, but {entry.source} sets {entry.dependency!r}. Misspelt?"
        events.log(logging.WARNING, ("config", name), message)
