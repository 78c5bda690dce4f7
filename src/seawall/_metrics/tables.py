"""Turns recent metrics into the tables that `seawall top` and the console show, with the rows in trouble first."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seawall._metrics import catalogue as m
from seawall._metrics.recent import Recent
from seawall._metrics.scrape import Samples
from seawall._util.text import duration

_FINE, _WORRYING, _BAD = 0, 1, 2
_GOOD_SUCCESS = 0.99
_SAGA_QUEUE = "saga:"
# As in the alerts.
_OLD_BACKLOG = 300
_NEARLY_FULL = 0.9
_POOR_SUCCESS = 0.9


class Cell(NamedTuple):
    text: str
    level: int = _FINE


_NONE = Cell("-")


def tables_of(recent: Recent) -> dict[tuple[str, ...], list[list[Cell]]]:
    """The rows under each table's headings. The notes are a table with no headings, and one cell to a row."""
    now = recent.samples
    names = [name for (name,) in now.owners(m.BREAKER_STATE)]
    notes = [Cell(trouble, _BAD) for trouble in recent.troubles]
    notes += [note._replace(text=f"{name}: {note.text}") for name in names for note in _notes(now, name)]
    for (server,) in now.owners(m.SERVER_IN_FLIGHT):
        if would := _rates(now, m.REQUESTS_WOULD_HAVE, server):
            notes.append(Cell(f"{server}: observing only; it would {would}"))
    for (store,) in now.owners(m.STORE_UP):
        if not now.get(m.STORE_UP, store):
            notes.append(Cell(f"store {store}: its database gives no answer, so the backlog is not current", _BAD))
    for store, saga in now.owners(m.STUCK_SAGAS):
        if stuck := now.get(m.STUCK_SAGAS, store, saga):
            notes.append(Cell(f"{saga}: {stuck:.0f} stuck saga{'s' * (stuck > 1)}", _BAD))
    queues = now.owners(m.BACKLOG)
    several_stores = len({store for store, _ in queues}) > 1
    parts = {
        ("Dependency", "Calls/s", "Success", "Att/call", "p99", "In flight", "Breaker", "Fallback"): [
            _dependency(now, name) for name in names
        ],
        (): [[note] for note in notes],
        ("Backlog", "Waiting", "Oldest", "Dead"): [_queue(now, store, name, several_stores) for store, name in queues],
        ("Server", "Requests/s", "5xx", "p99", "In flight", "Shed/s", "Limited/s"): [
            _server(now, name) for (name,) in now.owners(m.SERVER_IN_FLIGHT)
        ],
    }
    return {headings: sorted(rows, key=lambda row: -level_of(row)) for headings, rows in parts.items() if rows}


def level_of(row: Sequence[Cell]) -> int:
    return max(cell.level for cell in row)


def _dependency(now: Samples, name: str) -> list[Cell]:
    calls, durations = now.total(m.CALLS, name), now.histogram(m.CALL_DURATION, name)
    judged = calls - now.total(m.CALLS, name, "ignored")
    success = now.total(m.CALLS, name, "success") / judged if judged > 1e-9 else None
    limit, fallbacks = now.get(m.LIMIT, name), now.total(m.FALLBACKS, name)
    in_flight = f"{now.total(m.IN_FLIGHT, name):.0f}" + ("" if limit is None else f"/{limit:.0f}")
    return [
        Cell(name),
        _rate(calls) if now.get(m.CALLS, name, "success") is not None else _NONE,
        _NONE if success is None else Cell(_percent(success), (success < _GOOD_SUCCESS) + (success < _POOR_SUCCESS)),
        Cell(f"{now.total(m.ATTEMPTS, name) / durations.count:.2f}") if durations.count else _NONE,
        _time(durations.quantile(0.99)),
        Cell(in_flight, _BAD if now.total(m.SATURATION, name) >= _NEARLY_FULL else _FINE),
        _breaker(now, name, "main"),
        Cell(_percent(fallbacks / calls), _WORRYING if fallbacks else _FINE) if calls else _NONE,
    ]


def _breaker(now: Samples, name: str, which: str) -> Cell:
    closed, opened, probing = (now.total(m.BREAKER_STATE, name, which, state) for state in m.STATES)
    for action, level in (("open", _BAD), ("closed", _WORRYING)):
        # While an override spreads, some processes do not have it yet.
        if now.get(m.OVERRIDE_LEFT, name, action) and not (closed if action == "open" else opened):
            return Cell(f"forced {action}", level)
    if not opened and not probing:
        return Cell("closed")
    share = f" {opened + probing:.0f}/{closed + opened + probing:.0f}" if closed else ""
    return Cell(("open" if opened else "half-open") + share, _BAD)


def _notes(now: Samples, name: str) -> Iterator[Cell]:
    for action in m.ACTIONS:
        if left := now.get(m.OVERRIDE_LEFT, name, action):
            yield Cell(f"the override '{action}' has {_age(left)} left", _WORRYING)
    if (short := _breaker(now, name, "short_deadline")).text.startswith(("open", "half-open")):
        yield Cell(f"the breaker for short deadlines is {short.text}", _BAD)
    if (endpoints := now.total(m.OPEN_ENDPOINTS, name)) and _breaker(now, name, "main").text == "closed":
        yield Cell(f"the breaker is open for {endpoints:.0f} of its endpoints or hosts", _BAD)
    if now.total(m.GIVE_UPS, name, "budget"):
        yield Cell("the retry budget is empty", _WORRYING)
    if refused := _rates(now, m.REJECTIONS, name):
        yield Cell(f"refused: {refused}", _WORRYING)
    if (pool := now.total(m.POOL_SATURATION, name)) >= _NEARLY_FULL:
        yield Cell(f"a pool is {pool:.0%} full, and {now.total(m.POOL_QUEUED, name):.0f} wait for a connection", _BAD)
    if waiting := now.total(m.WAITING_FOR_RECOVERY, name):
        yield Cell(f"{waiting:.0f} wait for it to recover", _WORRYING)
    if now.total(m.THROTTLED, name):
        yield Cell(f"throttled to {now.total(m.LIMIT, name):.0f} at once, to fit its capacity or quota", _WORRYING)
    if (queued := now.total(m.QUEUED, name) - waiting) > 0:
        yield Cell(f"{queued:.0f} wait for a slot", _WORRYING)
    if now.get(m.OBSERVE_ONLY, name):
        would = _rates(now, m.WOULD_HAVE, name)
        yield Cell("observing only" + (f"; it would {would}" if would else ""))


def _rates(now: Samples, metric: m.Metric, name: str) -> str:
    [choices] = metric.choices.values()
    rates = {choice.replace("_", " "): now.total(metric, name, ending=choice) for choice in choices}
    return ", ".join(f"{choice} {_rate(rate).text}/s" for choice, rate in rates.items() if rate)


def _queue(now: Samples, store: str, name: str, several_stores: bool) -> list[Cell]:
    waiting, age = now.total(m.BACKLOG, store, name), now.total(m.BACKLOG_AGE, store, name)
    if name.startswith(_SAGA_QUEUE):
        # A saga that waits for a dependency has nothing due, and so is in no backlog.
        saga = store, name.removeprefix(_SAGA_QUEUE)
        waiting = max(waiting, now.total(m.UNFINISHED_SAGAS, *saga))
        age = max(age, now.total(m.UNFINISHED_SAGAS_AGE, *saga))
    dead = now.get(m.DEAD_LETTERS, store, name)
    return [
        Cell(f"{store}: {name}" if several_stores else name),
        Cell(f"{waiting:,.0f}"),
        Cell(_age(age), _BAD if age > _OLD_BACKLOG else _FINE) if waiting else _NONE,
        _NONE if dead is None else Cell(f"{dead:,.0f}", _BAD if dead else _FINE),
    ]


def _server(now: Samples, name: str) -> list[Cell]:
    admitted, shed, limited = (now.total(metric, name) for metric in (m.REQUESTS, m.SHED, m.RATE_LIMITED))
    failed, counted = now.total(m.REQUESTS, name, ending="5xx"), now.get(m.RATE_LIMITED, name, "*") is not None
    return [
        Cell(name),
        _rate(admitted + shed + limited) if counted else _NONE,
        Cell(_percent(failed / admitted), _WORRYING if failed else _FINE) if admitted else _NONE,
        _time(now.histogram(m.REQUEST_DURATION, name).quantile(0.99)),
        Cell(f"{now.total(m.SERVER_IN_FLIGHT, name):.0f}"),
        _rate(shed, _BAD) if counted else _NONE,
        _rate(limited, _WORRYING) if counted else _NONE,
    ]


def _rate(per_second: float, level: int = _FINE) -> Cell:
    return Cell(f"{per_second:.1f}" if per_second < 100 else f"{per_second:,.0f}", level if per_second else _FINE)


def _percent(share: float) -> str:
    """Never rounded to all or nothing, which would hide the one failure in a thousand."""
    if share < 1e-9 or share > 1 - 1e-9:
        return f"{min(1.0, share):.0%}"
    return f"{min(0.999, max(0.001, share)):.1%}"


def _time(seconds: float | None) -> Cell:
    return _NONE if seconds is None else Cell(duration(seconds))


def _age(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
