"""The simulated dependency, and the ways in which it fails.

A fault is an async function of the backend and of whether the request comes from the one noisy or broken user.
"""

import asyncio
import math
from collections import Counter
from contextlib import nullcontext


def now():
    return asyncio.get_running_loop().time()


class StatusError(Exception):
    """An HTTP error. It is its own `response`, where Seawall looks for the status and headers."""

    def __init__(self, status, retry_after=None):
        self.status_code, self.headers = status, {"retry-after": str(retry_after)} if retry_after else {}
        self.retry_after = retry_after or 0

    @property
    def response(self):
        return self


class Backend:
    """Serves first in, first out. Work that it has accepted is done even if the caller has given up on it."""

    def __init__(self, scenario, chance):
        self.scenario, self.chance = scenario, chance
        self.attempts_during_fault = 0
        self.free_at = self.bucket_full_at = 0.0
        self.used_by_window = Counter()
        self._pool = asyncio.Semaphore(scenario.pool) if scenario.pool else nullcontext()

    async def handle(self, is_bad_user):
        if self.scenario.is_faulty(now()):
            self.attempts_during_fault += 1
            await self.scenario.fault(self, is_bad_user)
        else:
            await self.serve()

    async def serve(self, slowdown=1, reduced_capacity=None):
        scenario, turn = self.scenario, max(now(), self.free_at)
        capacity = reduced_capacity if reduced_capacity and scenario.is_faulty(turn) else scenario.capacity
        self.free_at = turn + self.chance.expovariate(1) / capacity
        seconds = self.free_at - now() + slowdown * scenario.latency * self.chance.lognormvariate(-0.02, 0.2)
        async with self._pool:
            await asyncio.sleep(seconds)


async def healthy(backend, is_bad_user):
    await backend.serve()


async def hang(backend, is_bad_user):
    await asyncio.sleep(3600)


async def refuse(backend, is_bad_user):
    await asyncio.sleep(0.001)
    raise ConnectionRefusedError


def answer(status, retry_after=None, after=0.01):
    async def fault(backend, is_bad_user):
        await asyncio.sleep(after)
        raise StatusError(status, retry_after)

    return fault


def slower(times):
    return lambda backend, _: backend.serve(slowdown=times)


def capacity(per_second):
    return lambda backend, _: backend.serve(reduced_capacity=per_second)


def token_bucket(per_second, status=429, retry_after=None, refusal_cost=0.0):
    """Holds a second's worth of tokens. A refusal may use part of one, up to a debt of another second."""
    refusal = answer(status, retry_after, after=0.02)

    def fault(backend, is_bad_user):
        debt = max(0.0, backend.bucket_full_at - now())
        if debt < 1:
            backend.bucket_full_at = now() + debt + 1 / per_second
            return backend.serve()
        backend.bucket_full_at = now() + min(2, debt + refusal_cost / per_second)
        return refusal(backend, is_bad_user)

    return fault


def per_minute(calls):
    """A fixed window, whose 429 says when the next one opens."""

    def fault(backend, is_bad_user):
        minute, second = divmod(now(), 60)
        backend.used_by_window[minute] += 1
        if backend.used_by_window[minute] <= calls:
            return backend.serve()
        return answer(429, math.ceil(60 - second), after=0.02)(backend, is_bad_user)

    return fault


def sometimes(share, fault):
    return lambda backend, is_bad_user: (fault if backend.chance.random() < share else healthy)(backend, is_bad_user)


def for_bad_user(fault):
    return lambda backend, is_bad_user: (fault if is_bad_user else healthy)(backend, is_bad_user)


def in_stages(faults_by_start):
    """Each fault takes over that many seconds after the first began."""

    def fault(backend, is_bad_user):
        start = max(each for each in faults_by_start if each <= backend.scenario.fault_age(now()))
        return faults_by_start[start](backend, is_bad_user)

    return fault
