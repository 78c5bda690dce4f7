from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seawall._policies.rate_limit.rates import RateLimit


@pytest.mark.parametrize(
    ("text", "count", "period"),
    [
        ("100/minute", 100, 60),
        ("100 per min", 100, 60),
        ("5/10s", 5, 10),
        ("2 per 10 seconds", 2, 10),
        ("\ufeff 10 / Hour\r\n", 10, 3600),
        ("1,000 requests per day", 1000, 86400),
        ("1_000/week", 1000, 604800),
        ("3/1.5s", 3, 1.5),
        ("1/100ms", 1, 0.1),
        ("7/m", 7, 60),
    ],
)
def test_rates_are_read_as_people_write_them(text, count, period):
    limit = RateLimit(text)
    assert (limit.count, limit.period) == (count, period)
    assert limit == RateLimit(count, per=timedelta(seconds=period))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", 'no "/"'),
        ("100", 'no "/"'),
        ("100/", "unit must be"),
        ("100/60", "unit must be"),
        ("100/minuet", "not 'minuet'"),
        ("/minute", "whole number"),
        ("-1/s", "whole number"),
        ("1.5/s", "whole number"),
        ("1,5/s", "whole number"),
        ("nan/s", "whole number"),
        ("\u0663/s", "whole number"),
        ("0/s", "at least 1"),
        ("5/0s", "period"),
        ("5/400d", "period"),
        ("5/month", "vary in length"),
        ("5/s; 100/minute", "as a list"),
        ("9" * 20 + "/s", "at most"),
        ("9" * 10_000 + "/s", "characters long"),
    ],
    ids=lambda value: value[:20],
)
def test_anything_else_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        RateLimit(text)


@pytest.mark.parametrize(
    ("rate", "given", "cause"),
    [
        ("1/s", {"algorithm": "gcra"}, "algorithm must be one of"),
        ("1/s", {"burst": 0}, "burst"),
        ("1/s", {"burst": float("nan")}, "burst"),
        ("1/day", {"burst": 10**9}, "100 years"),
        ("1/s", {"burst": 5, "algorithm": "fixed_window"}, "has none"),
        ("1/s", {"per": 5}, "per=5"),
        (1, {}, "per=60"),
        (1, {"per": -1}, "per must be"),
        (True, {"per": 1}, "whole number"),
    ],
)
def test_bad_settings_are_named(rate, given, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        RateLimit(rate, **given)


PIECES = ["0", "1", "25", "999", ".", ",", "_", "-", " ", "\n", "/", "per", "s", "ms", "min", "day", "req", "e9", "İ"]
NOISE = st.lists(st.sampled_from(PIECES), max_size=3).map("".join)
NEAR_MISSES = st.tuples(NOISE, st.sampled_from(["1/", "3 per "]), NOISE, st.sampled_from(["s", "h"])).map("".join)


@settings(max_examples=400)
@given(st.text() | NEAR_MISSES)
def test_any_text_is_refused_or_means_what_it_prints(text):
    try:
        limit = RateLimit(text)
    except ValueError as error:
        assert "rate limit" in str(error)
        assert str(error).isprintable()
    else:
        assert RateLimit(str(limit)) == limit


@given(st.integers(1, 10**12), st.integers(1000, 366 * 86400 * 10**6))
def test_every_limit_prints_as_text_that_reads_back(count, microseconds):
    limit = RateLimit(count, per=microseconds / 1e6)
    assert RateLimit(str(limit)) == limit
