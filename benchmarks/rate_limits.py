"""What a rate-limit decision costs in time and memory, beside the `limits` package in the same run.

Rounds of the two alternate, and the median round counts. In memory the time is the processor's, and with Redis, a
server of our own on loopback, it is the wall clock's.
"""

import asyncio
import gc
import statistics
import tempfile
import time
import tracemalloc

import limits
import limits.aio.storage
import limits.aio.strategies
import limits.storage
import limits.strategies
import redis.asyncio

from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._policies.rate_limit.rates import RateLimit
from seawall.redis import RedisLimits
from tests.support.redis_server import redis_server

# `limits` has no token bucket, so ours stands beside its cheapest strategy.
PAIRS = {
    "token_bucket": "FixedWindowRateLimiter",
    "fixed_window": "FixedWindowRateLimiter",
    "sliding_window": "MovingWindowRateLimiter",
}
RATE = "1000/hour"
ITEM = limits.parse(RATE)
KEYS = [f"user-{number}" for number in range(1000)]
REDIS_KEYS = KEYS[:100]
ROUNDS = 41


def ours(algorithm, store=None):
    return RateLimiter(RateLimit(RATE, algorithm=algorithm), store=store, name="benchmark")


def race(our_round, their_round, calls, now=time.perf_counter):
    """Microseconds a call for each. A round returns how many calls it was allowed, which must be all."""
    times = {our_round: [], their_round: []}
    for _ in range(1 + ROUNDS):
        for one_round, taken in times.items():
            began = now()
            allowed = one_round()
            taken.append((now() - began) / calls * 1e6)
            assert allowed == calls
    return [statistics.median(taken[1:]) for taken in times.values()]


def race_sync(limiter, peer, keys, now=time.perf_counter):
    def our_round():
        allowed = 0
        for key in keys:
            if limiter.hit(key):
                allowed += 1
        return allowed

    def their_round():
        allowed = 0
        for key in keys:
            if peer.hit(ITEM, key):
                allowed += 1
        return allowed

    return race(our_round, their_round, len(keys), now)


def race_async(runner, limiter, peer):
    async def our_round():
        return sum([bool(await limiter.ahit(key)) for key in REDIS_KEYS])

    async def their_round():
        return sum([await peer.hit(ITEM, key) for key in REDIS_KEYS])

    return race(lambda: runner.run(our_round()), lambda: runner.run(their_round()), len(REDIS_KEYS))


def bytes_a_key(hit, keys=100_000):
    """All that stays allocated, the key's own text included."""
    gc.collect()
    tracemalloc.start()
    for number in range(keys):
        hit(f"user-{number}")
    gc.collect()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / keys


def show(what, algorithm, mine, theirs, unit):
    print(f"{what:12} {algorithm:15} seawall {mine:7.2f} {unit}   limits {theirs:7.2f} {unit}   {theirs / mine:.2f}x")


def in_memory():
    for algorithm, strategy in PAIRS.items():
        peer = getattr(limits.strategies, strategy)(limits.storage.MemoryStorage())
        show("memory", algorithm, *race_sync(ours(algorithm), peer, KEYS * 3, time.process_time), "us")


def on_redis():
    with tempfile.TemporaryDirectory() as folder, redis_server(folder) as server, asyncio.Runner() as runner:
        store = RedisLimits(server.url, timeout=5)
        pool = redis.asyncio.ConnectionPool.from_url(server.url)
        for algorithm, strategy in PAIRS.items():
            peer = getattr(limits.strategies, strategy)(limits.storage.RedisStorage(server.url, key_prefix=algorithm))
            show("redis", algorithm, *race_sync(ours(algorithm, store), peer, REDIS_KEYS), "us")
            storage = limits.aio.storage.RedisStorage(
                f"async+{server.url}", implementation="redispy", key_prefix=algorithm, connection_pool=pool
            )
            peer = getattr(limits.aio.strategies, strategy)(storage)
            show("redis, async", algorithm, *race_async(runner, ours(algorithm, store), peer), "us")
        runner.run(store.aclose())
        runner.run(pool.aclose())


def footprint():
    for algorithm, strategy in PAIRS.items():
        # A slow rate, so that no key is forgotten during the run.
        limiter, item = RateLimiter(RateLimit("10/day", algorithm=algorithm)), limits.parse("10/day")
        peer = getattr(limits.strategies, strategy)(limits.storage.MemoryStorage())
        mine = bytes_a_key(limiter.hit)
        show("100,000 keys", algorithm, mine, bytes_a_key(lambda key, p=peer, i=item: p.hit(i, key)), "B ")
        peer.storage.timer.join()


def main():
    in_memory()
    on_redis()
    footprint()


if __name__ == "__main__":
    main()
