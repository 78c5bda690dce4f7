"""What protection costs a call that does nothing, beside the peers: `python -m benchmarks.calls`.

Contenders take turns in short rounds, and each one's figure is its median round, in CPU time. With `--memory` it
also calls a million different paths and hosts, which takes two minutes.
"""

import asyncio
import contextlib
import logging
import platform
import resource
import statistics
import sys
import time

import httpx2
import pyresilience
import tenacity
from httpware.middleware import chain
from httpware.middleware import resilience as httpware

import seawall
from seawall._calls.adapter import CallAdapter
from seawall._calls.executor import execute_sync

ROUNDS, CALLS = 31, 3000
ENDPOINTS = 1_000_000
REQUEST = httpx2.Request("GET", "http://billing.test/")
RESPONSE = httpx2.Response(200, request=REQUEST)


async def answer(request):
    return RESPONSE


def answer_now(request):
    return RESPONSE


async def value(request):
    return 1


def value_now(request):
    return 1


def tenacity_stack():
    slots = asyncio.Semaphore(100)

    @tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_random_exponential(0.1))
    async def call(request):
        async with slots, asyncio.timeout(1):
            return await value(request)

    return call


def with_open_breaker():
    breaker = seawall.Breaker(seawall.Consecutive(1), open_for=3600)
    dependency = seawall.Dependency("down", timeout=1, breaker=breaker)

    def fail():
        raise ConnectionError

    with contextlib.suppress(ConnectionError):
        dependency.call(fail, idempotent=False, thread=False)
    return dependency


def async_contenders():
    layers = [
        httpware.AsyncTimeout(timeout=1),
        httpware.AsyncCircuitBreaker(),
        httpware.AsyncBulkhead(max_concurrent=100),
        httpware.AsyncRetry(),
    ]
    return {
        "seawall": seawall.Dependency("billing", timeout=1).protect(idempotent=True)(value),
        "seawall, refused": with_open_breaker().protect(idempotent=True)(value),
        "httpware": chain.compose_async(layers, answer),
        "pyresilience": pyresilience.resilient(
            retry=pyresilience.RetryConfig(),
            timeout=pyresilience.TimeoutConfig(seconds=1),
            circuit_breaker=pyresilience.CircuitBreakerConfig(),
            bulkhead=pyresilience.BulkheadConfig(max_concurrent=100),
            retry_budget=pyresilience.RetryBudgetConfig(),
        )(value),
        "tenacity, semaphore, timeout": tenacity_stack(),
    }


def sync_contenders():
    layers = [httpware.CircuitBreaker(), httpware.Bulkhead(max_concurrent=100), httpware.Retry()]
    return {
        "seawall": seawall.Dependency("billing", timeout=1).protect(idempotent=True, thread=False)(value_now),
        "seawall, refused": with_open_breaker().protect(idempotent=True, thread=False)(value_now),
        "httpware": chain.compose(layers, answer_now),
    }


async def async_round(call):
    for _ in range(CALLS):
        try:  # noqa: SIM105 - suppress() would cost more than some contenders
            await call(REQUEST)
        except seawall.CircuitOpen:
            pass


async def sync_round(call):
    for _ in range(CALLS):
        try:  # noqa: SIM105
            call(REQUEST)
        except seawall.CircuitOpen:
            pass


async def microseconds(contenders, one_round):
    rounds = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, call in contenders.items():
            began = time.process_time()
            await one_round(call)
            await asyncio.sleep(0)  # the loop clears away this contender's cancelled timers
            rounds[name].append((time.process_time() - began) / CALLS * 1e6)
    return {name: statistics.median(times) for name, times in rounds.items()}


def megabytes_held(kind):
    """The resident memory after a tenth of the calls and after all of them, each to a new path or host."""
    dependency, readings = seawall.Dependency("webhooks", timeout=1), []
    for number in range(1, ENDPOINTS + 1):
        adapter = CallAdapter(dependency, target="POST", idempotent=True)
        adapter.host = f"https://{number}.test" if kind == "hosts" else "https://one.test"
        adapter.endpoint = f"POST {adapter.host}/{number}"
        execute_sync(adapter, int)()
        if number in (ENDPOINTS // 10, ENDPOINTS):
            readings.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return readings


def verdict(met):
    return "met" if met else "MISSED"


def main():
    logging.disable()
    print(f"Python {platform.python_version()}, {platform.machine()}")
    for kind, contenders, one_round, times_cheaper in (
        ("Async call, all policies", async_contenders(), async_round, 2),
        ("Sync call, thread=False", sync_contenders(), sync_round, 1.2),
    ):
        cost = asyncio.run(microseconds(contenders, one_round))
        print(kind)
        for name, each in cost.items():
            print(f"  {name:30} {each:6.2f} µs")
        ratio = cost["httpware"] / cost["seawall"]
        print(f"  {ratio:.2f} times cheaper than httpware; target {times_cheaper}: {verdict(ratio >= times_cheaper)}")
    for kind in ("paths", "hosts") if "--memory" in sys.argv else ():
        early, late = megabytes_held(kind)
        print(f"A million {kind}: {early:.1f} MB after a tenth, {late:.1f} MB after all: {verdict(late - early < 1)}")


if __name__ == "__main__":
    main()
