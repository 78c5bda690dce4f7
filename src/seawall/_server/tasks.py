"""Finds the asyncio tasks that a handler has started, by a context variable that they have inherited from it.

asyncio keeps no record of which task started which, so a search must look at every task of the event loop. Requests
that ask at about the same time therefore share one search, and the more tasks there are, the longer they wait for it.
"""

import asyncio
import gc
import sys
from collections import defaultdict
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
Task = asyncio.Task[Any]

# Looking at a task takes about a microsecond, so searches take at most a tenth of the loop's time.
_DELAY_PER_TASK = 10e-6


class _Search:
    def __init__(self) -> None:
        # For each caller: the value that it asks about, what it does with the tasks, and where the result goes.
        self.askers: list[tuple[object, Callable[[list[Task]], Any], asyncio.Future[Any]]] = []


class TaskFinder:
    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable
        # The next search of each event loop, by the loop's id. Only the loop's timer keeps it alive.
        self._searches: WeakValueDictionary[int, _Search] = WeakValueDictionary()
        self._delay = 0.0

    async def with_tasks(self, value: object, use: Callable[[list[Task]], T]) -> T:
        """Call `use` with this loop's unfinished tasks in which the variable has this very object as its value.

        It is called straight after the search, before any of them can start another.
        """
        loop = asyncio.get_running_loop()
        if (search := self._searches.get(id(loop))) is None:
            search = self._searches[id(loop)] = _Search()
            loop.call_later(self._delay, self._run, search, context=Context())
        result: asyncio.Future[T] = loop.create_future()
        search.askers.append((value, use, result))
        return await result

    def _run(self, search: _Search) -> None:
        del self._searches[id(asyncio.get_running_loop())]
        tasks, found = asyncio.all_tasks(), defaultdict(list)
        for task in tasks:
            found[id(_context_of(task).get(self._variable))].append(task)
        self._delay = _DELAY_PER_TASK * len(tasks)
        for value, use, result in search.askers:
            if not result.cancelled():
                try:
                    result.set_result(use(found[id(value)]))
                except Exception as error:
                    result.set_exception(error)


def _context_of(task: Task) -> Context:
    if sys.version_info >= (3, 12):
        return task.get_context()
    # Python 3.11 has no accessor. A task that is written in C reports its own context before that of any callback.
    for candidate in (getattr(task, "_context", None), *gc.get_referents(task)):
        if isinstance(candidate, Context):
            return candidate
    return Context()
