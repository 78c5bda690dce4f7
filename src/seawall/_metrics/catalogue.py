"""Every metric: its name, its labels, and how the values of several processes combine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import add
from typing import Literal, get_args

from seawall._calls.overrides import Action
from seawall._policies.shedding.queue import PRIORITIES

Labels = tuple[str, ...]
Kind = Literal["counter", "gauge", "histogram"]

# Close together from 10 ms to 2.5 s, where most timeouts lie.
BUCKETS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75),
    *(1.0, 1.5, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0),
)


@dataclass(frozen=True, eq=False)
class Metric:
    """The application chooses the values of the labels in `owner`. Those in `choices` are known ahead."""

    kind: Kind
    otel_name: str
    description: str
    owner: Labels
    choices: Mapping[str, Labels] = field(default_factory=dict)
    in_seconds: bool = False
    combine: Callable[[float, float], float] = add

    @property
    def labels(self) -> Labels:
        return *self.owner, *self.choices

    @property
    def name(self) -> str:
        """In Prometheus. OpenTelemetry's own translation of `otel_name` gives the same."""
        return self.otel_name.replace(".", "_") + "_seconds" * self.in_seconds + "_total" * (self.kind == "counter")


ALL: dict[str, Metric] = {}


def _define(
    kind: Kind,
    name: str,
    description: str,
    owner: Labels,
    *,
    in_seconds: bool = False,
    combine: Callable[[float, float], float] = add,
    **choices: Labels,
) -> Metric:
    metric = Metric(kind, f"seawall.{name}", description, owner, choices, in_seconds or kind == "histogram", combine)
    ALL[metric.name] = metric
    return metric


DEPENDENCY, ROUTE, SUBSCRIPTION, SAGA = ("dependency",), ("server", "route"), ("subscription",), ("saga",)
_SERVER, _STORE, _QUEUE = ("server",), ("store",), ("store", "subscription")

# The row of the messages that no worker has yet copied to their subscriptions.
OUTBOX = "(outbox)"
STATES = ("closed", "open", "half_open")
BREAKERS = ("main", "short_deadline")
ACTIONS: Labels = get_args(Action)
_ENDS = ("success", "timeout", "transient", "failure", "busy", "rejected", "ignored")
_REFUSALS = ("circuit_open", "bulkhead_full", "rate_limited", "deadline")
_WAITS = ("recovery", "slot")
_STOPS = (
    *("attempts", "budget", "failing", "unsafe", "spent", "retries_off", "override", "still_running", "not_transient"),
    "workers_busy",
    *_REFUSALS,
)
_FAILURES = ("timeout", "dependency_timeout", "dependency_unavailable", "dependency_failed", *_REFUSALS[:3])

# Calling out
CALLS = _define("counter", "calls", "Calls, by how they ended before any fallback", DEPENDENCY, outcome=_ENDS)
ATTEMPTS = _define("counter", "attempts", "Attempts, by how they ended", DEPENDENCY, outcome=_ENDS)
CALL_DURATION = _define(
    "histogram", "call.duration", "Time of the calls that made an attempt, with queueing and backoff", DEPENDENCY
)
ATTEMPT_DURATION = _define("histogram", "attempt.duration", "Time of the attempts that succeeded", DEPENDENCY)
RETRIES = _define("counter", "retries", "Retries that were decided on", DEPENDENCY)
HEDGES = _define("counter", "hedges", "Second attempts that were started beside a slow one", DEPENDENCY)
WAITS = _define("counter", "waits", "Waits before an attempt, by what they were for", DEPENDENCY, reason=_WAITS)
WAIT_TIME = _define("counter", "wait", "Time spent in those waits", DEPENDENCY, in_seconds=True, reason=_WAITS)
GIVE_UPS = _define("counter", "give_ups", "Failed calls, by why no attempt followed", DEPENDENCY, reason=_STOPS)
REJECTIONS = _define("counter", "rejections", "Attempts that were not made", DEPENDENCY, reason=_REFUSALS)
FALLBACKS = _define(
    "counter", "fallbacks", "Calls that a stand-in answered", DEPENDENCY, source=("stale", "default", "call")
)
TRANSITIONS = _define(
    "counter", "breaker.transitions", "Changes of a breaker's state", DEPENDENCY, breaker=BREAKERS, to=STATES
)
WOULD_HAVE = _define(
    "counter",
    "would_have",
    "What observe-only mode would have done",
    DEPENDENCY,
    action=("refuse", "delay", "retry", "cut_short", "fall_back"),
)
BREAKER_STATE = _define(
    "gauge", "breaker.state", "Processes whose breaker is in this state", DEPENDENCY, breaker=BREAKERS, state=STATES
)
OPEN_ENDPOINTS = _define(
    "gauge",
    "breaker.open_endpoints",
    "Endpoints and hosts whose own breaker is not closed, in the process with the most",
    DEPENDENCY,
    combine=max,
)
WAITING_FOR_RECOVERY = _define("gauge", "breaker.waiting", "Calls that wait for a breaker to close", DEPENDENCY)
THROTTLED = _define("gauge", "bulkhead.throttled", "Processes that have lowered the automatic limit", DEPENDENCY)
BUDGET = _define("gauge", "retry.budget", "Retry tokens left, of 10, in the poorest process", DEPENDENCY, combine=min)
IN_FLIGHT = _define("gauge", "bulkhead.in_flight", "Attempts that hold a slot", DEPENDENCY)
QUEUED = _define("gauge", "bulkhead.queued", "Attempts that wait, for a slot or for recovery", DEPENDENCY)
LIMIT = _define("gauge", "bulkhead.limit", "Slots", DEPENDENCY)
SATURATION = _define(
    "gauge", "bulkhead.saturation", "Share of the slots in use, in the fullest process", DEPENDENCY, combine=max
)
POOL_IN_USE = _define("gauge", "pool.in_use", "Pooled connections in use", DEPENDENCY)
POOL_QUEUED = _define("gauge", "pool.queued", "Callers that wait for a connection", DEPENDENCY)
POOL_SATURATION = _define(
    "gauge", "pool.saturation", "Share of the connections in use, in the fullest pool", DEPENDENCY, combine=max
)
TIMEOUT = _define("gauge", "timeout", "The timeout in force", DEPENDENCY, in_seconds=True, combine=max)
OBSERVE_ONLY = _define("gauge", "observe_only", "1 in observe-only mode", DEPENDENCY, combine=max)
OVERRIDE_LEFT = _define(
    "gauge",
    "override.left",
    "Time until an override ends, or 0 without one",
    DEPENDENCY,
    in_seconds=True,
    combine=max,
    action=ACTIONS,
)

# Being called
REQUESTS = _define(
    "counter", "requests", "Admitted requests", ROUTE, status=("1xx", "2xx", "3xx", "4xx", "5xx", "none")
)
REQUEST_DURATION = _define("histogram", "request.duration", "Time from arrival to the start of the response", ROUTE)
SHED = _define(
    "counter",
    "requests.shed",
    "Requests that were shed",
    ROUTE,
    priority=PRIORITIES,
    reason=("overloaded", "isolated", "expired"),
)
RATE_LIMITED = _define("counter", "requests.rate_limited", "Requests over their client's rate limit", ROUTE)
FAILED = _define("counter", "requests.failed", "Requests answered in the handler's place", ROUTE, reason=_FAILURES)
DEGRADED = _define("counter", "requests.degraded", "Responses that were built on a fallback", ROUTE)
REQUESTS_WOULD_HAVE = _define(
    "counter",
    "requests.would_have",
    "What a middleware in observe-only mode would have done",
    ROUTE,
    action=("shed", "delay", "rate_limit", "cut_short", "translate"),
)
SERVER_IN_FLIGHT = _define("gauge", "server.in_flight", "Requests that hold a slot", _SERVER)
SERVER_QUEUED = _define("gauge", "server.queued", "Requests that wait for a slot", _SERVER)
SERVER_HUNG_ROUTES = _define(
    "gauge", "server.hung_routes", "Routes that hang, and have a limit of their own", _SERVER, combine=max
)
SERVER_STUCK_WORKERS = _define(
    "gauge",
    "server.stuck_workers",
    "The largest share of a pool's workers that stuck requests hold",
    _SERVER,
    combine=max,
)
SERVER_LIMIT = _define(
    "gauge", "server.limit", "The lowest limit on a process's requests, while there is one", _SERVER, combine=min
)
LIMITED_ALONE = _define("counter", "rate_limit.store_failures", "Rate-limit decisions made without their Redis", ())

# Work that must not be lost
DELIVERIES = _define(
    "counter",
    "deliveries",
    "What became of messages in this worker",
    SUBSCRIPTION,
    outcome=("delivered", "failed", "postponed", "duplicate", "lease_lost", "dead"),
)
DELIVERY_DURATION = _define("histogram", "delivery.duration", "Time of the deliveries that succeeded", SUBSCRIPTION)
WORKER_ERRORS = _define("counter", "worker.errors", "Times that a worker could not reach its database or broker", ())
SAGAS = _define("counter", "sagas", "Sagas that ended or got stuck", SAGA, state=("completed", "compensated", "stuck"))
SAGA_STEPS = _define(
    "counter",
    "saga.steps",
    "Attempts at a saga's steps and undos",
    SAGA,
    outcome=("done", "refused", "failed", "gave_up", "postponed"),
)
BACKLOG = _define("gauge", "backlog", "Messages that are due and not yet delivered", _QUEUE, combine=max)
BACKLOG_AGE = _define("gauge", "backlog.age", "Age of the oldest of them", _QUEUE, in_seconds=True, combine=max)
DEAD_LETTERS = _define("gauge", "dead_letters", "Dead letters", _QUEUE, combine=max)
STUCK_SAGAS = _define("gauge", "stuck_sagas", "Sagas that wait for a person", (*_STORE, *SAGA), combine=max)
UNFINISHED_SAGAS = _define(
    "gauge", "unfinished_sagas", "Sagas that have not ended, stuck ones too", (*_STORE, *SAGA), combine=max
)
UNFINISHED_SAGAS_AGE = _define(
    "gauge", "unfinished_sagas.age", "Age of the oldest such saga", (*_STORE, *SAGA), in_seconds=True, combine=max
)
STORE_UP = _define("gauge", "store.up", "1 while the store's figures are fresh", _STORE, combine=max)
