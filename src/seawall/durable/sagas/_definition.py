"""A saga as the application declares it, and what each of its steps is given."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from seawall._policies.retry import Retry
from seawall._util import validation
from seawall._util.validation import Duration
from seawall.durable._queue.retries import DEFAULT_RETRY_FOR
from seawall.durable.sagas import _machine
from seawall.durable.sagas._machine import Action, History, PlannedStep

_MAX_STEPS = 100
_ATTEMPTS, _UNDO_ATTEMPTS = 5, 20
_LONGEST_BACKOFF = 300
_LONGEST_TIME = 100 * 365 * 86400
# Names go into idempotency keys, and so into headers.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


class StepFailed(Exception):
    """Raise it in a step that was refused and surely had no effect. It is not retried, and the saga turns back.

    With `final`, it also says that no earlier attempt with this idempotency key has had an effect, or ever will.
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
    """The code of a step. Where the user gave a number of attempts, transient failures use them too."""

    planned: PlannedStep
    forward: StepFunction
    undo: StepFunction | None
    timeout: float
    retry: Retry
    retry_for: float
    has_own_attempts: bool
    has_own_undo_attempts: bool

    def retries_by_age(self, action: Action) -> bool:
        return action.cannot_turn_back and not (self.has_own_undo_attempts if action.undo else self.has_own_attempts)

    def function(self, undo: bool) -> StepFunction:
        return self.undo if undo and self.undo else self.forward


class Saga:
    """A named list of steps. Give it a new `version` when you add, remove, rename or reorder them.

    A saga that is still going forward `deadline` seconds after its start turns back.
    """

    def __init__(self, name: str, *, version: int = 1, deadline: Duration | None = None) -> None:
        self.name = check_saga_name("a saga", name)
        self.version = validation.count("version", version)
        if self.version >= 2**63:
            raise ValueError(f"version must be under 2**63, not {version}")
        self.deadline = check_deadline(deadline)
        self._steps: dict[str, Step] = {}
        self._plan: tuple[PlannedStep, ...] = ()  # The waits and sleeps are here, but not in `_steps`.
        self._sealed = False

    def __repr__(self) -> str:
        return f"<Saga {self.name} version {self.version}: {', '.join(step.name for step in self._plan)}>"

    def step(
        self,
        name: str,
        function: StepFunction,
        *,
        undo: StepFunction | None,
        pivot: bool = False,
        local: bool = False,
        timeout: Duration = 30,
        attempts: int | None = None,
        undo_attempts: int | None = None,
        retry_for: Duration = DEFAULT_RETRY_FOR,
        backoff: Duration = 1,
    ) -> Self:
        """Add a step. With `local`, it and its undo get `.tx`, which commits together with the saga's progress.

        A step has 5 attempts and an undo 20. Where the saga cannot turn back, a transient failure uses none, and is
        retried for `retry_for`. A number of attempts that is given here counts every failure.
        """
        self._check_room_for(name)
        if (pivot or undo) and (earlier := next((each.name for each in self._plan if each.pivot), None)):
            raise ValueError(f"{name!r} comes after the pivot {earlier!r}, so it can have no undo and be no pivot")
        _check_function(f"the step {name!r}", function)
        if undo is not None:
            _check_function(f"the undo of {name!r}", undo)
        tries = _ATTEMPTS if attempts is None else validation.count("attempts", attempts)
        undo_tries = _UNDO_ATTEMPTS if undo_attempts is None else validation.count("undo_attempts", undo_attempts)
        base = validation.seconds("backoff", backoff)
        planned = PlannedStep(name, tries, 0 if undo is None else undo_tries, bool(pivot), bool(local))
        self._steps[name] = Step(
            planned,
            function,
            undo,
            timeout=validation.seconds("timeout", timeout),
            retry=Retry(tries, base, max(base, _LONGEST_BACKOFF)),
            retry_for=validation.seconds("retry_for", retry_for),
            has_own_attempts=attempts is not None,
            has_own_undo_attempts=undo_attempts is not None,
        )
        self._plan += (planned,)
        return self

    def wait_for(self, name: str, *, timeout: Duration = timedelta(days=30)) -> Self:
        """Wait for `store.signal(tx, saga_id, name, data)`. Later steps find its data in `.results[name]`.

        After `timeout`, the saga turns back. If it is past its pivot, it is stuck until the signal comes.
        """
        self._check_room_for(name)
        self._plan += (PlannedStep(name, 1, 0, waits_for="signal", seconds=_seconds("timeout", timeout)),)
        return self

    def sleep(self, name: str, seconds: Duration) -> Self:
        """Pause before the next step. As in a wait, the saga holds no worker meanwhile, and can be cancelled."""
        self._check_room_for(name)
        self._plan += (PlannedStep(name, 1, 0, waits_for="time", seconds=_seconds("seconds", seconds)),)
        return self

    def _check_room_for(self, name: str) -> None:
        if self._sealed:
            raise ValueError(f"the saga {self.name!r} is in use: add all its steps before you register it")
        if check_saga_name("a step", name) in (step.name for step in self._plan):
            raise ValueError(f"the saga {self.name!r} has a step {name!r} already")
        if len(self._plan) >= _MAX_STEPS:
            raise ValueError(f"a saga has at most {_MAX_STEPS} steps")


def plan_of(saga: Saga) -> tuple[PlannedStep, ...]:
    return saga._plan


def seal(saga: Saga) -> None:
    """Refuse further steps, since the saga is about to be used."""
    if not saga._plan:
        raise ValueError(f"the saga {saga.name!r} has no steps")
    saga._sealed = True


def shape_of(plan: _machine.Plan) -> list[object]:
    """What a worker's code and a stored saga must agree on. Their attempts and timeouts may differ."""
    return [(step.name, bool(step.undo_attempts), step.pivot, step.local, step.waits_for) for step in plan]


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
    return None if deadline is None else _seconds("deadline", deadline)


def _seconds(setting: str, given: Duration) -> float:
    if (seconds := validation.seconds(setting, given)) > _LONGEST_TIME:
        raise ValueError(f"{setting} must be under 100 years, not {given!r}")
    return seconds


def check_saga_name(what: str, name: object) -> str:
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
