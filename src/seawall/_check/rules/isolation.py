"""Check 8: one slow dependency cannot take every connection or thread, and waiting work has a limit."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.libraries import is_one_of
from seawall._check.model.outbound import host_of
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import (
    LOOPS,
    always_exits,
    argument,
    dotted,
    enclosing,
    find,
    holds,
    is_constant,
    last_name,
    mentions,
    parent,
    receiver,
    start,
)
from seawall._check.rules.contract import Level, RuleVerdict, rule

_GATED = r"semaphore|^acquire$|^qsize$|^full$|_work_queue"


@rule(
    "isolation",
    check="Isolation",
    section="Bulkhead and load shedding",
    why="When one dependency slows down it fills the shared pool, and calls to the healthy ones wait behind it.",
    fix="Give each dependency its own client or pool, with its own limit.",
    bad="""
        import httpx

        client = httpx.AsyncClient(timeout=2)

        async def page():
            return await client.get("https://rates.example/"), await client.get("https://stock.example/")
    """,
    good="""
        import httpx

        rates, stock = httpx.AsyncClient(timeout=2), httpx.AsyncClient(timeout=2)

        async def page():
            return await rates.get("https://rates.example/"), await stock.get("https://stock.example/")
    """,
)
def isolation(code: Codebase) -> Iterator[RuleVerdict]:
    served: dict[ast.Call, set[str]] = defaultdict(set)
    for outbound in code.outbounds.calls:
        if guard := code.guard.get(outbound):
            level: Level = "pass" if guard.has("bulkhead") else "review"
            yield RuleVerdict(level, guard.made or guard.use, "Its bulkhead is switched off.", guard.name)
        elif outbound.library.shares_pool and len(outbound.clients) == 1:
            served[outbound.clients[0]].update(filter(None, [host_of(outbound.url)]))
    for pool, submissions in _uses(code, "executors", ("submit", "map", "run_in_executor")).items():
        jobs = (job for call in submissions for given in call.args[:2] for job in code.reader.functions(given))
        reached = (reach.outbound for job in jobs for reach in code.outbounds.below(job, pool))
        served[pool].update(each.dependency for each in reached if each.library.kind == "rpc" or host_of(each.url))
    for pool, names in served.items():
        apart = re.search("limit_per_host|mounts", code.reader.behind(pool, 1))
        if len(names) < 2 or apart or not _outlives_its_function(pool):
            yield RuleVerdict("pass", pool)
        else:
            message = f"One pool serves {len(names)} dependencies: {', '.join(sorted(names)[:5])}."
            yield RuleVerdict(
                "review" if any(n.isupper() for n in names) and len(names) < 3 else "defect", pool, message
            )


@rule(
    "unbounded-queue",
    check="Isolation",
    section="Bulkhead and load shedding",
    why="When work comes faster than it is done, memory and waiting time grow until the process is killed.",
    fix="Give the queue a size, and refuse or slow the producer when it is full.",
    bad="""
        import asyncio

        jobs = asyncio.Queue()

        async def accept(job):
            await jobs.put(job)

        async def work():
            while True:
                await (await jobs.get()).run()
    """,
    good="""
        import asyncio

        jobs = asyncio.Queue(maxsize=100)

        async def accept(job):
            await jobs.put(job)

        async def work():
            while True:
                await (await jobs.get()).run()
    """,
)
def unbounded_queue(code: Codebase) -> Iterator[RuleVerdict]:
    yield from _grpc_servers(code)
    held_back = _held_back_by_prefetch(code)
    entries = [call for handler in code.handlers for call in handler.calls]
    fed = {*code.handlers, *code.graph.below(entries, len(code.scopes))} - held_back
    takers = _uses(code, "queues", ("get", "get_nowait"))
    for queue, puts in _uses(code, "queues", ("put", "put_nowait")).items():
        size = argument(queue, "maxsize", 0)
        puts = [put for put in puts if put.args and not isinstance(put.args[0], ast.Constant)]
        open_to_world = any(scope_of(put) in fed or _is_endless(put) for put in puts)
        is_worked = any(enclosing(get, LOOPS) for get in takers.get(queue, []))
        gated = any(scope_of(put).mentions(_GATED) or _waits_until_empty(put) for put in puts)
        has_limit = size is not None and ((most := code.reader.number(size)) is None or most > 0)
        if has_limit or gated or all(scope_of(put) in held_back for put in puts):
            yield RuleVerdict("pass", queue)
        elif (
            _outlives_its_function(queue)
            and (open_to_world or is_worked)
            and not _is_for_one_stream(queue)
            and not all(map(_may_refuse, puts))
        ):
            yield RuleVerdict("defect", queue, "This work queue has no size limit.")
        elif open_to_world or _outlives_its_function(queue):
            yield RuleVerdict("review", queue, "A queue has no size limit; what fills it may be bounded.")
    for executor, calls in _uses(code, "executors", ("submit",)).items():
        free = [call for call in calls if not scope_of(call).mentions(f"{_GATED}|^result$|^wait$")]
        lasting = _outlives_its_function(executor)
        if any(_is_endless(call) or (lasting and scope_of(call) in code.handlers) for call in free):
            yield RuleVerdict("defect", executor, "Work is submitted without limit, and an executor's queue has none.")
        elif free and lasting:
            yield RuleVerdict("review", executor, "An executor's queue has no limit; what fills it may be bounded.")
        else:
            yield RuleVerdict("pass", executor)


def _grpc_servers(code: Codebase) -> Iterator[RuleVerdict]:
    for call in code.calls_named("server"):
        if (path := code.reader.path(call.func)) in ("grpc.server", "grpc.aio.server"):
            options = code.reader.options(call, ["maximum_concurrent_rpcs"])
            limit = argument(call, "maximum_concurrent_rpcs", 4) or next((value for _, value in options.given), None)
            if (limit and not code.reader.is_only(limit, None)) or code.anywhere(r"seawall\.grpc"):
                yield RuleVerdict("pass", call)
            elif options.hidden or options.forwarded:
                yield RuleVerdict("review", call, "Whether the gRPC server limits its calls cannot be seen.")
            else:
                harm = "queue without limit for a thread" if path == "grpc.server" else "pile up without limit"
                yield RuleVerdict("defect", call, f"With no `maximum_concurrent_rpcs`, calls {harm}.")


def _held_back_by_prefetch(code: Codebase) -> set[LexicalScope]:
    """The functions that pass on messages which are not yet acknowledged. The broker sends only so many of those."""
    if not code.anywhere(r"(prefetch_count\s*=\s*|set_qos\()[^0\s)]"):
        return set()
    found: set[LexicalScope] = set()
    for consumer in (each for each in code.consumers if each.subscription and each.broker != "task queue"):
        functions = [consumer.scope, *code.graph.below(find(consumer.body, ast.Call), 20)]
        at_once = any(
            each.arg in ("auto_ack", "no_ack") and not is_constant(each.value, False)
            for each in getattr(consumer.subscription, "keywords", ())
        )
        if not at_once and not any(last_name(c) in ("ack", "basic_ack") for f in functions for c in f.calls):
            found.update(functions)
    puts, gets = _uses(code, "queues", ("put", "put_nowait")), _uses(code, "queues", ("get", "get_nowait"))
    bounded = (queue for queue, calls in puts.items() if all(scope_of(call) in found for call in calls))
    return found | {scope_of(call) for queue in bounded for call in gets.get(queue, [])}


def _uses(code: Codebase, group: str, methods: tuple[str, ...]) -> dict[ast.Call, list[ast.Call]]:
    """For each queue or executor that is made, the calls of these methods on it."""
    found: dict[ast.Call, list[ast.Call]] = defaultdict(list)
    for call in code.calls_named(*methods):
        target = argument(call, "executor", 0) if last_name(call) == "run_in_executor" else receiver(call)
        for value in code.reader.foreign(target):
            if len(value.calls) == 1 and is_one_of(group, value.path.removesuffix("()")):
                found[value.calls[0]].append(call)
    return found


def _outlives_its_function(made: ast.Call) -> bool:
    scope, above = scope_of(made), parent(made)
    target = above.targets[0] if isinstance(above, ast.Assign) else getattr(above, "target", None)
    return not scope.is_function or isinstance(target, ast.Attribute) or last_name(target) in scope.shared_names


def _is_for_one_stream(queue: ast.Call) -> bool:
    """Such a queue ends with its connection, and holds only what that one peer has not yet read."""
    owner = scope_of(queue).owner or scope_of(queue)
    return re.search("Stream|Socket|Channel|Connection|Session", owner.name) is not None


def _waits_until_empty(put: ast.Call) -> bool:
    waits = (each for each in scope_of(put).loops if isinstance(each, ast.While) and mentions(each.body, "^sleep$"))
    tests = (call for each in waits if not holds(each.body, put) for call in find(each.test, ast.Call))
    return any(last_name(each) == "empty" and dotted(receiver(each)) == dotted(receiver(put)) for each in tests)


def _may_refuse(put: ast.Call) -> bool:
    """Whether its function first compares a count, and may turn the work away."""
    earlier = (branch for branch in scope_of(put).branches[:20] if start(branch) < start(put))
    counting = (each for each in earlier if isinstance(each.test, ast.Compare) and always_exits(each.body))
    return any(isinstance(op, (ast.Gt, ast.GtE)) for each in counting for op in getattr(each.test, "ops", []))


def _is_endless(call: ast.Call) -> bool:
    loop = enclosing(call, ast.While)
    leaves = loop and any(isinstance(node, (ast.Break, ast.Return)) for node in ast.walk(loop))
    return bool(loop and is_constant(loop.test, True) and not leaves)
