"""The scenarios. A `Target` is the least % served during and after the fault, and the most load and mean wait."""

from functools import partial

from benchmarks.gauntlet.faults import (
    answer,
    capacity,
    for_bad_user,
    hang,
    healthy,
    in_stages,
    per_minute,
    refuse,
    slower,
    sometimes,
    token_bucket,
)
from benchmarks.gauntlet.simulation import Scenario, Target

unavailable, internal_error = answer(503), answer(500)


def restarts():
    """A short break should cost users a wait, and not an error."""

    def restart(seconds, traffic, target, fault=refuse, **settings):
        return Scenario(
            f"restart of {seconds} s, {traffic}", fault, target, during=seconds, **{"deadline": 4} | settings
        )

    quiet, usual = {"rate": 5, "capacity": 50, "before": 5}, {"capacity": 160, "rounds": 3}
    rare = {"rate": 0.2, "before": 18, "rounds": 100}
    slow = {"timeout": 30, "deadline": 60, "latency": 2, "before": 5, "after": 10}
    yield restart(0.3, "5/s", Target(89, 96, 2.45), rounds=20, **quiet)
    yield restart(2, "5/s", Target(97, 96, 1.05), rounds=10, **quiet)
    yield restart(0.3, "80/s", Target(96, 96, 0.5), **usual)
    yield restart(1, "80/s", Target(97, 96, 0.35), **usual)
    yield restart(2, "80/s", Target(97, 96, 0.25), **usual)
    yield restart(1, "1000/s", Target(94, 96, 0.2), rate=1000, capacity=2000, before=0.5, after=1)
    yield restart(2, "503s", Target(92, 96, 0.4), unavailable, **usual)
    yield restart(2, "200/s, 80% busy", Target(97, 93, 0.25), rate=200, capacity=250, after=10)
    yield restart(2, "40/s, 80% busy", Target(93, 92, 0.4), rate=40, capacity=50, after=12, rounds=2)
    yield restart(2, "slow calls", Target(81, 96, 0.85), rate=20, rounds=4, **slow)
    yield restart(2, "50 processes", Target(95, 94, 0.95), rate=300, capacity=600, processes=50)
    yield restart(2, "rare calls", Target(96, 96, 5.5), **rare)
    yield restart(2, "rare calls, 503s", Target(92, 96, 5.3), unavailable, **rare)


def brownouts():
    """A dependency that has lost capacity should be kept busy with work that is still wanted."""

    def brownout(traffic, left, target, rate=80, **settings):
        settings = {"during": 30, "after": 5, "capacity": 2 * rate, "ceiling": 100 * left / rate} | settings
        return Scenario(f"brownout to {left}/s of {rate}/s{traffic}", capacity(left), target, rate=rate, **settings)

    yield brownout("", 40, Target(44, 96, 0.65, 0.75))
    yield brownout("", 20, Target(18, 95, 0.35, 0.85))
    yield brownout("", 150, Target(40, 96, 0.65, 0.75), rate=300, during=12, after=2)
    yield brownout(", 10 endpoints", 40, Target(44, 96, 0.65, 0.9), endpoints=10)
    yield brownout(", 50 processes", 100, Target(31, 94, 0.65, 1.65), rate=200, during=20, processes=50)


def batches_and_quotas():
    """A batch should wait its turn, and a quota should be used in full without being hammered."""
    batch = partial(Scenario, rate=0, deadline=None, during=3600)
    model = partial(Scenario, timeout=30, latency=2, before=5, after=0)
    over = partial(model, rate=20, deadline=10, during=90, ceiling=50)
    ten_a_second = token_bucket(10, retry_after=1)
    yield batch("batch of 3000", healthy, Target(97, load=1.15), batch=3000)
    yield batch("batch of 3000, 500/s served", healthy, Target(97, load=1.55), batch=3000, capacity=500)
    yield over("quota, twice over", token_bucket(10), Target(49, load=1.35))
    yield over("quota, twice over, Retry-After", ten_a_second, Target(49, load=1.4))
    yield over("quota, twice over, refusals count", token_bucket(10, 429, 1, refusal_cost=1), Target(37, load=0.7))
    yield model("quota, burst of 300", ten_a_second, Target(96, load=2.1), rate=0, batch=300, deadline=60, during=120)
    yield batch("quota, batch of 1000", token_bucket(50, retry_after=1), Target(97, load=1.4), batch=1000)
    jobs = {"batch": 300, "workers": 20, "timeout": 60, "latency": 1}
    yield batch("quota by the minute, 20 workers", per_minute(60), Target(97, load=1.45), **jobs)


def random_failures():
    """Failures that have nothing to do with load should be retried."""
    for percent, served, load in (10, 98, 1.25), (30, 94, 1.6), (60, 43, 1.3):
        yield Scenario(f"{percent}% errors", sometimes(percent / 100, unavailable), Target(served, load=load))
    rare = {"rate": 0.2, "deadline": 4, "during": 2000}
    yield Scenario("30% errors, rare calls", sometimes(0.3, unavailable), Target(95, load=1.6), **rare)
    yield Scenario("one replica of three dead", sometimes(1 / 3, refuse), Target(92, load=1.6))
    yield Scenario("one replica of three slow", sometimes(1 / 3, slower(40)), Target(91, load=1.6))
    stragglers = sometimes(0.02, slower(20))
    yield Scenario("2% stragglers", stragglers, Target(98, load=1.15), timeout=0.5)
    yield Scenario("2% stragglers, no time to retry", stragglers, Target(96, load=1.15), timeout=0.5, deadline=0.5)


def one_broken_part():
    """One broken endpoint or user should not take the others along."""

    def part(kind, what, fault, rate, bad_rate, target, **settings):
        name = f"one {kind} {what}, {bad_rate / (rate + bad_rate):.0%} of calls"
        settings |= {"rate": rate, "bad_rate": bad_rate, "bad_user_has_own_endpoint": kind == "endpoint"}
        return Scenario(name, for_bad_user(fault), target, **settings)

    yield part("endpoint", "gives 503", unavailable, 64, 16, Target(98, load=0.95))
    yield part("endpoint", "gives 503", unavailable, 8, 72, Target(97, load=0.25))
    yield part("endpoint", "hangs", hang, 40, 120, Target(97, load=0.4), timeout=2)
    yield part("endpoint", "is over quota", token_bucket(10, retry_after=1), 40, 40, Target(98, load=1.25))
    yield part("user", "gets 500", internal_error, 5, 100, Target(97, load=1.15), during=10, rounds=3)
    yield part("user", "gets 500", internal_error, 80, 100, Target(98, load=1.15), during=10)
    yield part("user", "gets 503", unavailable, 8, 72, Target(96, load=1.3))
    yield part("user", "gets 429", answer(429, 1), 8, 72, Target(98, load=1.25))
    yield part("user", "gets 429", answer(429, 1), 40, 40, Target(98, load=1.35))


def outages():
    """Nothing can be served. The dependency should be spared, users told at once, and recovery noticed."""

    def outage(what, fault, served_after, load, wait=0.05, **settings):
        return Scenario(f"outage, {what}", fault, Target(0, served_after, load, wait), ceiling=0, **settings)

    scattered = {"rate": 4, "endpoints": 20, "before": 20, "during": 30, "after": 10, "rounds": 4}
    yield outage("refused", refuse, 84, 0.15)
    yield outage("hung", hang, 85, 0.2, 0.1)
    yield outage("503", unavailable, 84, 0.15)
    yield outage("500", internal_error, 83, 0.35)
    yield outage("429", answer(429), 82, 0.15)
    yield outage("503 with Retry-After", answer(503, 1), 81, 0.15)
    yield outage("5/s", refuse, 84, 0.7, rate=5, before=10, during=10, rounds=10)
    yield outage("rare calls", refuse, 67, 0.85, 0.1, rate=0.2, deadline=4, before=60, during=300, after=30, rounds=10)
    yield outage("refused, 20 rare endpoints", refuse, 87, 0.5, **scattered)
    yield outage("hung, 20 rare endpoints", hang, 83, 0.4, 0.25, **scattered)
    yield outage("refused, 50 processes", refuse, 76, 0.85, rate=100, processes=50)
    yield outage("hung, 50 processes", hang, 47, 0.75, 0.5, rate=100, processes=50)


def shedding():
    """A dependency that sheds load pays a little for each refusal, so retries would leave it less to serve with."""

    def sheds(what, per_second, target, retry_after=None, refusal_cost=0.2, **settings):
        fault = token_bucket(per_second, 503, retry_after, refusal_cost)
        return Scenario(f"sheds above {per_second}/s of 80/s{what}", fault, target, 100 * per_second / 80, **settings)

    yield sheds("", 40, Target(36, load=1.2))
    yield sheds("", 64, Target(72, load=1.35))
    yield sheds(", 20 processes", 40, Target(29, load=1.55), processes=20)
    yield sheds(", refusals free", 40, Target(51, load=1.25), refusal_cost=0)
    yield sheds(", Retry-After", 40, Target(37, load=1.2), retry_after=1)


def false_alarms():
    """A dependency that is only slower should be left alone."""
    untouched = Target(98, load=1.15)
    yield Scenario("12 times slower", slower(12), untouched)
    yield Scenario("12 times slower, 300/s", slower(12), untouched, rate=300, during=8)
    yield Scenario(
        "14 times slower after a restart", in_stages({0: refuse, 1: healthy, 3: slower(14)}), Target(97, 96, 1.2)
    )
    yield Scenario("70% are 12 times slower", sometimes(0.7, slower(12)), untouched)
    yield Scenario("2% stray 429s", sometimes(0.02, answer(429)), untouched)


def being_called():
    """The middleware, in front of a handler that serves 120 requests a second, or 100 slow ones."""
    quick, slow = partial(Scenario, deadline=1, pool=6), partial(Scenario, deadline=1, pool=50, latency=0.5)
    hung = {"rate": 20, "bad_rate": 80, "during": 15, "bad_user_has_own_endpoint": True}
    protected = hung | {"timeout": 0.5, "bad_route_calls_dependency": True}
    noisy, cold = {"rate": 90, "bad_rate": 100, "during": 15}, {"before": 0, "during": 5, "ceiling": 33}
    yield quick("inbound, noisy tenant", healthy, Target(93, load=0.75), knows_tenants=True, **noisy)
    yield quick("inbound, a route's dependency hangs", for_bad_user(hang), Target(98, load=0.35), **protected)
    yield quick("inbound, a route hangs", for_bad_user(hang), Target(97, load=1), **hung)
    yield slow("inbound, slow work, 80% busy", healthy, Target(98, load=1.15))
    yield slow("inbound, slow work, twice over", healthy, Target(46, load=0.65), 50, rate=200, before=0, during=15)
    yield quick("inbound, cold start, 4 times slower", slower(4), Target(32, 92, 0.45), rate=90, after=5, **cold)
    yield quick("inbound, cold start, 3 times over", healthy, Target(33, load=0.45), rate=360, after=0, **cold)


_GROUPS = restarts, brownouts, batches_and_quotas, random_failures, one_broken_part, outages, shedding, false_alarms
SCENARIOS = [scenario for group in (*_GROUPS, being_called) for scenario in group()]
