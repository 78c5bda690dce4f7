import json
import math

import pytest

from seawall._drill.comparison import compare
from seawall._drill.figures import Figure, Target, in_words
from seawall._drill.measures import Measures, percentile
from seawall._drill.scale import Scale
from seawall._drill.scenarios import Trial
from tests.drill.made_up import FLAKY, SLOW, flood, run_of, storm


def values(comparison):
    return {figure.key: tuple(figure.values.values()) for figure in comparison.figures}


def recovery(fails):
    run = run_of("any", SLOW, lambda due: (503 if fails(due) else 200, 0.05))
    return Measures(run, in_time=3).recovery(7, 15)


@pytest.mark.parametrize(
    ("numbers", "share", "expected"),
    [
        (range(1, 101), 0.99, 99),
        (range(1, 101), 0.07, 7),
        ([3, 1, 2], 0.5, 2),
        ([1, 2, math.inf], 0.5, 2),
        ([1, 2, math.inf], 0.99, None),
        ([], 0.5, None),
    ],
)
def test_percentile(numbers, share, expected):
    assert percentile(numbers, share) == expected


def test_the_figures_of_a_retry_storm():
    comparison = storm(breaker_openings=2)
    assert values(comparison) == {
        "load": (6, 1),
        "peak_load": pytest.approx((6, 1)),
        "success": (0, 0),
        "wait": (None, 0.002),
        "recovery": (None, 1.5),
        "failed_after": (640, 120),
        "breakers": (2,),
    }
    assert comparison.verdict("Seawall") == "Seawall met 2 of 2 targets"
    assert comparison.verdict("tenacity") == "tenacity met 0 of 2 targets"
    assert comparison.doubts == []


def test_a_short_burst_shows_in_the_busiest_second():
    figures = values(storm(attempts=lambda due: 3 if 2.5 <= due < 3.5 else 0))
    assert (figures["load"][1], figures["peak_load"][1]) == pytest.approx((0.6, 3))


def test_recovery_must_last():
    assert recovery(lambda due: 2 <= due < 7) == 0
    assert recovery(lambda due: 2 <= due < 7 or 11 <= due < 12) == 5
    assert recovery(lambda due: due >= 14.5) is None


def test_recovery_allows_one_failure_in_twenty_and_no_more():
    assert recovery(lambda due: round(80 * due) % 20 == 0) == 0
    assert recovery(lambda due: round(80 * due) % 16 == 0) is None


def test_the_figures_of_an_overload():
    assert values(flood()) == {
        "early_goodput": pytest.approx((0.008, 0.992)),  # with what was under way at the onset
        "goodput": (0, 1),
        "p99": (0.9, 0.2),
        "refused": (0, 0.8),
    }


def test_quick_refusals_do_not_flatter_the_wait():
    run = Measures(run_of("any", SLOW, lambda due: (200, 0.4) if due == 3 else (503, 0.001)), in_time=3)
    assert run.latency(2, 7, 0.99) == 0.001
    assert run.latency(2, 7, 0.99, refusals=False) == 0.4


def test_goodput_counts_when_the_answer_came():
    run = Measures(run_of("any", SLOW, lambda due: (200, 2.0)), in_time=3)
    assert (run.goodput(0, 2), run.goodput(2, 4)) == (0, 80)


def test_a_breaker_that_opens_misses_the_flaky_target():
    comparison = compare(FLAKY, [run_of("tenacity", FLAKY), run_of("Seawall", FLAKY, breaker_openings=1)])
    assert [figure.key for figure in comparison.missed()] == ["breakers"]
    assert comparison.verdict("tenacity") == "tenacity met 2 of 2 targets"
    assert comparison.as_json()["met"] is False


def test_a_watch_shorter_than_the_target_does_not_judge_recovery():
    brief = Trial("slow", Scale(watch_for=3))
    comparison = compare(brief, [run_of(stack, brief, lambda due: (503, 0)) for stack in brief.stacks])
    assert comparison.verdict("Seawall") == "Seawall met 1 of 1 targets"


def test_doubts_are_spoken():
    [late] = storm(lag=0.2).doubts
    assert "Seawall run the sender itself fell behind: 1% of requests left 0.2 s late" in late
    [stalled] = storm(longest_stall=0.4, stalled_role="gateway").doubts
    assert "gateway process stood still for 0.4 s" in stalled
    [busy] = storm(busiest=0.99, busiest_role="service").doubts
    assert "service process used a whole core" in busy
    [sick] = compare(SLOW, [run_of("tenacity", SLOW, lambda due: (504, 3)), run_of("Seawall", SLOW)]).doubts
    assert "tenacity run only 0% of requests succeeded before the fault" in sick


def test_a_near_miss_is_not_rounded_into_the_target():
    figure = Figure("load", "Load", "times", {"near": 1.1525, "on": 1.15}, Target("at most", 1.15))
    assert (figure.shown("near"), figure.met("near")) == ("1.1525x", False)
    assert (figure.shown("on"), figure.met("on")) == ("1.15x", True)


@pytest.mark.parametrize(
    ("value", "unit", "words"),
    [(0, "seconds", "0 s"), (0.0524, "seconds", "52 ms"), (3.004, "seconds", "3 s"), (0.9975, "share", "99.8%")],
)
def test_words(value, unit, words):
    assert in_words(value, unit) == words


def test_json_has_numbers_verdicts_and_timelines():
    result = json.loads(json.dumps(storm().as_json(), allow_nan=False))
    assert result["figures"]["recovery"] == {
        "label": "Recovery to 95% success",
        "unit": "seconds",
        "values": {"tenacity": None, "Seawall": 1.5},
        "target": {"relation": "at most", "limit": 3},
        "met": {"tenacity": False, "Seawall": True},
    }
    onset = result["timelines"]["tenacity"][8]
    assert onset == {"at": 0, "success": 0, "load": 480, "goodput": 16, "timed": True, "p50": None, "p99": None}


@pytest.mark.parametrize(("call_time", "timeout"), [(0.005, 0.1), (0.05, 0.5), (0.5, 2)])
def test_each_layer_leaves_room_for_the_one_below(call_time, timeout):
    scale = Scale(call_time)
    assert scale.timeout == timeout
    assert 3 * timeout + 0.1 + 0.2 < scale.service_timeout < scale.gateway_timeout
