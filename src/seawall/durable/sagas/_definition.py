"""A saga as the application declares it, and what each of its steps is given."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from seawall._policies.retry import Retry
from seawall._util import validation
from seawall._util.validation import Duration
from seawall.durable.sagas import _machine
from seawall.durable.sagas._machine import Action, History, PlannedStep

_MAX_STEPS = 100
_LONGEST_BACKOFF = 300
_LONGEST_DEADLINE = 100 * 365 * 86400
# Names go into idempotency keys, and so into headers.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


class StepFailed(Exception):
    """Raise it in a step that was refused and surely had no effect. It is not retried, and the saga turns back.

    It speaks for this attempt alone, unless `final`: no earlier attempt with this key has had an effect, or ever will.
    """

    final = False

    def __init__(self, *arguments: object, final: bool = False) -> None:
        super().__init__(*arguments)
        self.final = bool(final)


class SagaError(ValueError):
    """There is no such saga, its row cannot be read, or it is not in a state that allows this."""


@dataclass(frozen=True, slots=True)
class StepContext:
    """`idempotency_key` is the same in every attempt. An undo has a key of its own, and its step's as `forward_key`.

    `results` holds what the finished steps returned, by name. An undo cannot count on finding its own step there.
    """

    saga: str
    saga_id: str
    step: str
    input: Any
    results: Mapping[str, Any]
    idempotency_key: str
    forward_key: str | None
    attempt: int
    _tx: Any = None

    @property
    def tx(self) -> Any:
        """A local step's transaction: a `Session`, or an `AsyncSession` in an `async def`."""
        if self._tx is None:
            raise AttributeError(f"the step {self.step!r} has no transaction: declare it with local=True")
        return self._tx


StepFunction = Callable[[StepContext], object]


@dataclass(frozen=True, slots=True)
class Step:
    planned: PlannedStep
    forward: StepFunction
    undo: StepFunction | None
    timeout: float
    retry: Retry

    def function(self, undo: bool) -> StepFunction:
        return self.undo if undo and self.undo else self.forward


class Saga:
    """A named list of steps. Give it a new `version` when you add, remove, rename or reorder them.

    A saga that is still going forward `deadline` seconds after its start turns back.
    """

    def __init__(self, name: str, *, version: int = 1, deadline: Duration | None = None) -> None:
        self.name = _check_name("a saga", name)
        self.version = validation.count("version", version)
        if self.version >= 2**63:
            raise ValueError(f"version must be under 2**63, not {version}")
        self.deadline = check_deadline(deadline)
        self.steps: dict[str, Step] = {}
        self._sealed = False

    def __repr__(self) -> str:
        return f"<Saga {self.name} version {self.version}: {', '.join(self.steps)}>"

    def step(
        self,
        name: str,
        function: StepFunction,
        *,
        undo: StepFunction | None,
        pivot: bool = False,
        local: bool = False,
        timeout: Duration = 30,
        attempts: int = 5,
        undo_attempts: int = 20,
        backoff: Duration = 1,
    ) -> Self:
        """Add a step. With `local`, it and its undo get `.tx`, which commits together with the saga's progress."""
        if self._sealed:
            raise ValueError(f"the saga {self.name!r} is in use: add all its steps before you register it")
        if _check_name("a step", name) in self.steps:
            raise ValueError(f"the saga {self.name!r} has a step {name!r} already")
        if len(self.steps) >= _MAX_STEPS:
            raise ValueError(f"a saga has at most {_MAX_STEPS} steps")
        if (pivot or undo) and (earlier := next((each.name for each in plan_of(self) if each.pivot), None)):
            raise ValueError(f"{name!r} comes after the pivot {earlier!r}, so it can have no undo and be no pivot")
        _check_function(f"the step {name!r}", function)
        if undo is not None:
            _check_function(f"the undo of {name!r}", undo)
        undo_attempts, base = validation.count("undo_attempts", undo_attempts), validation.seconds("backoff", backoff)
        retry = Retry(validation.count("attempts", attempts), base, max(base, _LONGEST_BACKOFF))
        planned = PlannedStep(name, attempts, 0 if undo is None else undo_attempts, bool(pivot), bool(local))
        self.steps[name] = Step(planned, function, undo, validation.seconds("timeout", timeout), retry)
        return self


def plan_of(saga: Saga) -> tuple[PlannedStep, ...]:
    return tuple(step.planned for step in saga.steps.values())


def seal(saga: Saga) -> None:
    """It is about to be used, and takes no more steps."""
    if not saga.steps:
        raise ValueError(f"the saga {saga.name!r} has no steps")
    saga._sealed = True


def can_run(saga: Saga, plan: _machine.CallAdapter) -> bool:
    """Whether a saga that began with `plan` has these steps. Their attempts and timeouts may differ."""

    def shape(steps: _machine.CallAdapter) -> list[object]:
        return [(step.name, bool(step.undo_attempts), step.pivot, step.local) for step in steps]

    return shape(plan) == shape(plan_of(saga))


def context_for(saga: str, id: str, nonce: str, input: object, history: History, action: Action) -> StepContext:
    """The data is copied, so that no attempt sees what another has changed in it."""
    assert action.step is not None
    key = f"{nonce}:{action.step.name}"
    own, forward = (f"{key}:undo", key) if action.undo else (key, None)
    input, results = copy.deepcopy((input, _machine.results(history)))
    return StepContext(saga, id, action.step.name, input, results, own, forward, action.attempt)


def is_async(function: StepFunction) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def check_deadline(deadline: Duration | None) -> float | None:
    seconds = None if deadline is None else validation.seconds("deadline", deadline)
    if seconds and seconds > _LONGEST_DEADLINE:
        raise ValueError(f"deadline must be under 100 years, not {deadline!r}")
    return seconds


def _check_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"the name of {what} must be 1 to 64 ASCII letters, digits or any of _.- and not {name!r}")
    return name


def _check_function(what: str, function: StepFunction) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{what} is a generator, so calling it would do nothing")
    try:
        inspect.signature(function).bind("context")
    except TypeError:
        raise TypeError(f"{what} must be a function of one argument, the step's context") from None
