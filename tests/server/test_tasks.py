import asyncio
from contextvars import Context, ContextVar

import pytest

from seawall._server import tasks

request = ContextVar("request")


def context_with(value):
    context = Context()
    context.run(request.set, value)
    return context


@pytest.mark.parametrize("kind", [asyncio.Task, asyncio.tasks._PyTask])
async def test_a_task_is_found_by_its_own_context_and_not_by_that_of_its_callback(kind):
    finder, ours, theirs = tasks.TaskFinder(request), object(), object()
    task = kind(asyncio.Event().wait(), context=context_with(ours))
    task.add_done_callback(id, context=context_with(theirs))
    assert await asyncio.gather(finder.with_tasks(ours, list), finder.with_tasks(theirs, list)) == [[task], []]
    task.cancel()
    await asyncio.wait([task])
    assert await finder.with_tasks(ours, list) == []


async def test_requests_share_a_search_and_one_that_leaves_does_not_end_it(monkeypatch):
    finder, searches = tasks.TaskFinder(request), []
    monkeypatch.setattr(asyncio, "all_tasks", lambda loop=None: searches.append(1) or set())
    leaving, *staying = [asyncio.create_task(finder.with_tasks(object(), list)) for _ in range(50)]
    await asyncio.sleep(0)
    leaving.cancel()
    assert await asyncio.gather(*staying) == [[]] * 49 and searches == [1]
    monkeypatch.undo()


async def test_an_error_in_one_callers_function_reaches_that_caller_alone():
    finder = tasks.TaskFinder(request)
    failed, found = await asyncio.gather(
        finder.with_tasks(object(), max), finder.with_tasks(object(), list), return_exceptions=True
    )
    assert isinstance(failed, ValueError) and found == []
