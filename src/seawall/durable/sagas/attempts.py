"""Calls one step once, within its timeout, and turns the outcome into an entry for the saga's history."""

import asyncio
import contextlib
import dataclasses
import inspect
import json
import math
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from seawall._calls.classify.causes import DEEPEST_CAUSE, causes
from seawall._calls.classify.known_errors import judge_if_known
from seawall._calls.classify.retry_info import outcome_unknown, retry_info_of
from seawall._calls.classify.verdicts import FAILED
from seawall._calls.deadlines import deadline
from seawall._calls.errors import Rejected
from seawall.durable._message import InvalidMessage, dump_data
from seawall.durable._queue import failure_history
from seawall.durable._queue.consumer import GiveUp, RunnerResources
from seawall.durable._worker.threads import as_exception
from seawall.durable._worker.transactions import HandlerTransaction, SessionTransaction
from seawall.durable.hooks import around_step
from seawall.durable.sagas._definition import StepContext, StepFailed, StepFunction, is_async
from seawall.durable.sagas._machine import Action, HistoryEntry

__all__ = ["around_step"]

MAX_RESULT_BYTES = 64 * 1024
_LONGEST_POSTPONEMENT = 3600


@dataclasses.dataclass(frozen=True, slots=True)
class Local:
    """A local step's transaction, and what writes the saga's progress in it and commits, given the step's result."""

    transaction: HandlerTransaction
    commit: Callable[[object], None]


async def attempt(
    function: StepFunction, context: StepContext, timeout: float, resources: RunnerResources, local: Local | None
) -> object:
    """What the step returned, as it will read back from the database."""
    work: asyncio.Future[object]
    with deadline(timeout), contextlib.ExitStack() as stack:
        for hook in around_step:
            stack.enter_context(hook(context))
        if is_async(function):
            work = asyncio.create_task(call_async(function, context, local))
        else:
            work = resources.threads.run(lambda: call(function, context, local))
        try:
            await asyncio.wait([work], timeout=timeout)
        finally:
            if not work.done():
                _abandon(work, resources, local)
        if not work.done():
            raise TimeoutError(f"the step did not end within {timeout:.3g} s")
        return work.result()


def call(function: StepFunction, context: StepContext, local: Local | None) -> object:
    if local is None:
        return _storable(function(context))
    try:
        result = _storable(function(dataclasses.replace(context, _tx=local.transaction.open())))
        local.commit(result)
        return result
    finally:
        local.transaction.close()


async def call_async(function: Callable[[StepContext], Any], context: StepContext, local: Local | None) -> object:
    try:
        if local is None:
            return _storable(await function(context))
        transaction = local.transaction
        assert isinstance(transaction, SessionTransaction)
        session, commit = transaction.open_async(), None
        try:
            result = _storable(await function(dataclasses.replace(context, _tx=session)))
            commit = partial(local.commit, result)
            return result
        finally:
            await transaction.end_async(commit=commit)
    except (SystemExit, asyncio.CancelledError) as error:
        raise as_exception(error) from error


def judge(action: Action, error: Exception) -> tuple[HistoryEntry, float]:
    """The entry for an attempt that raised, and the least wait before the next."""
    summary = failure_history.summarize(error)
    if isinstance(error, StepFailed) and (error.final or not _hides_a_lost_answer(error)):
        refusal = action.entry("refused", detail=summary.removeprefix("StepFailed: "))
        return dataclasses.replace(refusal, final=error.final), 0
    if isinstance(error, GiveUp):
        return action.entry("gave_up", detail=summary), 0
    for cause in (error, error.__cause__):
        if isinstance(cause, Rejected):
            asked = cause.retry_after if math.isfinite(cause.retry_after) else 0
            return action.entry("postponed", detail=summary), min(asked, _LONGEST_POSTPONEMENT)
    return action.entry("failed", detail=summary), 0


def _hides_a_lost_answer(error: StepFailed) -> bool:
    """Whether it was raised while handling a timeout or a 5xx, after which the call may have had its effect."""
    return any(_is_lost_answer(each, DEEPEST_CAUSE) for each in (error.__cause__, *_being_handled(error)))


def _being_handled(error: BaseException) -> Iterator[BaseException]:
    """The errors in whose `except` blocks it was raised, without those that a library caught on the way to its own."""
    frames = {frame for frame, _ in traceback.walk_tb(error.__traceback__)}
    for depth in range(DEEPEST_CAUSE):
        if error.__context__ is None:
            return
        error = error.__context__
        if not depth or (error.__traceback__ and error.__traceback__.tb_frame in frames):
            yield error


def _is_lost_answer(error: BaseException | None, depth: int) -> bool:
    """An error that says nothing by itself, such as an SDK's own or a `TaskGroup`'s, is judged by what it wraps."""
    if error is None or not depth:
        return False
    if isinstance(error, BaseExceptionGroup):
        return any(_is_lost_answer(member, depth - 1) for member in error.exceptions)
    if (verdict := judge_if_known(error)) is None:
        if (info := retry_info_of(error)) and info.transient:  # Its dependency knows more kinds of failure.
            return outcome_unknown(error)
        return _is_lost_answer(next(islice(causes(error), 1, None), error.__context__), depth - 1)
    if verdict.outcome not in FAILED:
        return False
    if any(map(retry_info_of, causes(error))):  # Seawall made the call, and knows about all its attempts.
        return outcome_unknown(error)
    # A refused connection agrees with the step's word that nothing happened.
    return verdict.timed_out or not verdict.unsent


def _storable(result: object) -> object:
    if inspect.iscoroutine(result):
        result.close()
        raise GiveUp("the step returned a coroutine: make it an async def, and await what it calls")
    try:
        return None if result is None else json.loads(dump_data(result, MAX_RESULT_BYTES))
    except InvalidMessage as error:
        raise GiveUp(f"what the step returned cannot be kept: {error}") from error


def _abandon(work: asyncio.Future[object], resources: RunnerResources, local: Local | None) -> None:
    if local is not None:
        local.transaction.abort()
    if isinstance(work, asyncio.Task):
        work.cancel()
    resources.stuck.add(work)
    work.add_done_callback(resources.stuck.discard)
    work.add_done_callback(lambda _: work.cancelled() or work.exception())
