"""Dependencies, protected functions and errors as process pools, task queues and `copy.deepcopy` meet them."""

import copy
import importlib
import pickle
import subprocess
import sys

import cloudpickle
import pytest
import requests

import seawall
from seawall._calls.classify.client_errors import ClientErrors


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_duplicate_in_the_same_process_is_the_original(duplicate):
    first, second = (seawall.Dependency("twin", timeout=1, rate_limit="5/second") for _ in range(2))
    limiter = seawall.RateLimiter("5/second")
    assert [duplicate(each) for each in (first, second, limiter)] == [first, second, limiter]


RECEIVER = """
import asyncio, pickle, sys, seawall
own = seawall.Dependency("known", timeout=1, retry=seawall.Retry(attempts=2))
known, unknown, functions = pickle.load(sys.stdin.buffer)
assert pickle.loads(known) is own
for _ in range(2):
    double, stand_in, halve, client = pickle.loads(functions)
    assert (double(2), stand_in(), asyncio.run(halve(4)), client.get()) == (4, "default", 2, "got")
assert pickle.loads(unknown).stats().calls == 8
assert pickle.loads(unknown).timeout == 3
"""


def test_another_process_has_one_counterpart_of_each_dependency():
    known = seawall.Dependency("known", timeout=1, retry=seawall.Retry(attempts=2))
    unknown = seawall.Dependency("unknown", timeout=3, retry=None, rate_limit=seawall.RateLimiter("99/second"))

    @unknown.protect(idempotent=True, thread=True)
    def double(number):
        return 2 * number

    @unknown.protect(idempotent=True, thread=False, fallback=seawall.Fallback(default="default"))
    def stand_in():
        raise ConnectionResetError

    @unknown.protect(idempotent=True, fallback=seawall.Fallback(stale_for=5, key=lambda number: number))
    async def halve(number):
        return number // 2

    class Client:
        @unknown.protect(idempotent=True, thread=False)
        def get(self):
            return "got"

    double(1)
    sent = pickle.dumps(known), pickle.dumps(unknown), cloudpickle.dumps((double, stand_in, halve, Client()))
    subprocess.run([sys.executable, "-c", RECEIVER], input=pickle.dumps(sent), check=True, timeout=60)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_an_error_stays_its_clients_too(duplicate):
    errors = ClientErrors(timeout=requests.ReadTimeout, connection=requests.ConnectionError)
    request = requests.Request("GET", "http://api.test/").prepare()
    ours = seawall.CircuitOpen("open", dependency="api", retry_after=3)
    error = errors.blend(ours, request=request, body=(chunk for chunk in ()))
    twin = duplicate(error)
    assert type(twin) is type(error)
    assert (str(twin), twin.dependency, twin.retry_after, twin.request.url) == ("open", "api", 3, request.url)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_an_error_keeps_the_unknown_outcome_that_only_its_context_showed(duplicate):
    def reset():
        raise ConnectionResetError

    api = seawall.Dependency("api", timeout=1)
    with pytest.raises(seawall.DeadlineExceeded) as caught:
        try:
            api.call(reset, idempotent=False, thread=False)
        finally:
            with seawall.deadline(0):
                api.call(int, idempotent=True, thread=False)
    assert seawall.outcome_unknown(caught.value)
    assert seawall.outcome_unknown(duplicate(caught.value))


@pytest.mark.parametrize("ours", [seawall.AttemptTimeout, seawall.BulkheadFull])
@pytest.mark.parametrize(
    ("module", "function"),
    [("grpc._errors", "own_error"), ("sqlalchemy._errors", "own_error"), ("redis._client.errors", "as_redis_error")],
)
def test_each_adapters_errors_can_be_pickled(module, function, ours):
    error = getattr(importlib.import_module(f"seawall.{module}"), function)(ours("no", dependency="api"))
    twin = pickled(error)
    assert (type(twin), str(twin), vars(twin).keys()) == (type(error), "no", vars(error).keys())


def test_a_cancelled_rpc_can_be_pickled():
    error = importlib.import_module("seawall.grpc._errors").Cancelled()
    assert (pickled(error).code(), pickled(error).details()) == (error.code(), error.details())


def test_a_limiter_with_a_shared_store_can_be_pickled():
    store = importlib.import_module("seawall.redis").RedisLimits("redis://limits.test")
    limiter = seawall.RateLimiter("5/second", store=store, name="search")
    assert pickled(limiter) is limiter
