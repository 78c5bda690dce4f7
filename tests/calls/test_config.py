import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall import Breaker, Bulkhead, ConfigError, Consecutive, Dependency, FailureCount, FailureRate, RateLimit, Retry
from seawall._util.durations import parse_duration


@pytest.fixture
def config(tmp_path, monkeypatch):
    def write(content):
        path = tmp_path / "seawall.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setenv("SEAWALL_CONFIG", str(path))
        return str(path)

    return write


def test_variables_override_the_file_which_overrides_the_code(config, monkeypatch):
    path = config("[dependencies.billing-eu]\ntimeout = 0.8\nretry.attempts = 2\nretry.cap = 3")
    monkeypatch.setenv("SEAWALL_BILLING_EU__RETRY__CAP", "1500ms")
    billing = Dependency("billing-eu", timeout=5, retry=Retry(attempts=9, base=0.2))
    assert (billing.timeout, billing.settings.retry) == (0.8, Retry(attempts=2, base=0.2, cap=1.5))
    assert billing._sources == {"timeout": path, "retry.attempts": path, "retry.cap": "SEAWALL_BILLING_EU__RETRY__CAP"}
    assert billing.total_timeout < billing._settings_in_code.total_timeout
    assert Dependency("stock", timeout=5).timeout == 5


@pytest.mark.parametrize(
    ("line", "setting", "value"),
    [
        ('total_timeout = "1m30s"', "total_timeout", 90),
        ('retry = {attempts = "2", budget = "0.5"}', "retry", Retry(attempts=2, budget=0.5)),
        ("retry = false", "retry", None),
        ("retry.budget = false", "retry", Retry(budget=None)),
        ('retry = {jitter = "Additive", base = "50 ms"}', "retry", Retry(jitter="additive", base=0.05)),
        ("breaker = true", "breaker", Breaker()),
        ("breaker.trip = {consecutive = 3}", "breaker", Breaker(Consecutive(3))),
        ('breaker.trip = {failures = 3, window = "1m"}', "breaker", Breaker(FailureCount(3, 60))),
        ("breaker.trip.rate = 0.4", "breaker", Breaker(FailureRate(0.4))),
        ('Bulkhead.Max-Wait = "auto"\nbulkhead.limit = 7', "bulkhead", Bulkhead(limit=7)),
        ("observe_only = true", "observe_only", True),
    ],
)
def test_each_kind_of_setting(config, line, setting, value):
    config(f"[dependencies.billing]\n{line}")
    assert getattr(Dependency("billing", timeout=1, breaker=None).settings, setting) == value


def test_statuses_are_replaced_and_exception_types_kept(config):
    config("[dependencies.billing]\ntransient = [500]")
    assert Dependency("billing", timeout=1, transient=(KeyError, 501))._classifier.transient == (KeyError, 500)


def test_a_rate_from_the_file_keeps_the_codes_algorithm(config):
    config('[dependencies.billing]\nrate_limit = "5/s"\n[dependencies.stock]\nrate_limit = ["5/s", "9/min"]')
    billing = Dependency("billing", timeout=1, rate_limit=RateLimit("1/s", algorithm="leaky_bucket"))
    assert billing._limiter.limits == (RateLimit("5/s", algorithm="leaky_bucket"),)
    assert list(map(str, Dependency("stock", timeout=1)._limiter.limits)) == ["5/second", "9/minute"]


def test_a_lower_rate_from_the_file_does_not_raise_the_burst(config):
    config('[dependencies.billing]\nrate_limit = "50/minute"')
    billing = Dependency("billing", timeout=1, rate_limit=RateLimit("100/minute", burst=5))
    assert billing._limiter.limits == (RateLimit("50/minute", burst=5),)


def test_a_rate_that_does_not_fit_the_codes_burst_names_its_source(monkeypatch):
    monkeypatch.setenv("SEAWALL_BILLING__RATE_LIMIT", "1/day")
    with pytest.raises(ConfigError, match=r"SEAWALL_BILLING__RATE_LIMIT: billing: rate_limit is wrong.*burst"):
        Dependency("billing", timeout=1, rate_limit=RateLimit("1000/s", burst=50_000))


def test_each_rate_from_the_file_is_like_the_codes_limit_of_the_nearest_period(config):
    config('[dependencies.billing]\nrate_limit = ["500/12h", "20/s"]')
    in_code = ["10/s", RateLimit("1000/day", algorithm="sliding_window")]
    billing = Dependency("billing", timeout=1, rate_limit=in_code)
    assert billing._limiter.limits == (RateLimit("500/12h", algorithm="sliding_window"), RateLimit("20/s"))


def test_a_variable_can_switch_a_part_off_and_an_empty_one_is_unset(monkeypatch):
    monkeypatch.setenv("SEAWALL_BILLING__RETRY", "off")
    monkeypatch.setenv("SEAWALL_BILLING__RETRY__ATTEMPTS", "5")
    monkeypatch.setenv("SEAWALL_BILLING__TIMEOUT", "")
    monkeypatch.setenv("SEAWALL_PORT", "tcp://what-kubernetes-adds")
    billing = Dependency("billing", timeout=1)
    assert (billing.settings.retry, billing.timeout) == (None, 1)


def test_a_file_as_windows_saves_it(config):
    config(codecs.BOM_UTF8 + b"\r\n[Dependencies.Billing]\r\n\r\nTimeout = 0.8\r\n")
    assert Dependency("billing", timeout=1).timeout == 0.8


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[dependencies.other]\ntimout = 1", "other has no setting 'timout'. Did you mean 'timeout'"),
        ("[dependencies.billing]\nretry.atempts = 1", "Did you mean 'retry.attempts'"),
        ("[dependencies.billing]\nattempts = 1", "Did you mean 'retry.attempts'"),
        ("[dependencies.billing]\ntimeout = -1", "timeout is wrong.*more than 0"),
        ("[dependencies.billing]\ntimeout = nan", "timeout is wrong"),
        ('[dependencies.billing]\ntimeout = "0,8"', "not a duration"),
        ("[dependencies.billing]\nretry = 3", "retry is wrong: write true or false, not 3"),
        ("[dependencies.billing]\r\ntimeout =\u00a00.8", "line 2, column 10.*NO-BREAK SPACE"),
        ("[dependencies.billing]\ntimeout = \u201c800ms\u201d", "line 2.*LEFT DOUBLE QUOTATION MARK"),
        ("[dependencies.billing]\nretry.attempts = 1.5", "retry.attempts is wrong.*whole"),
        ("[dependencies.billing]\nbreaker.trip = {falures = 1}", "consecutive = 5"),
        ('[dependencies.billing]\nrate_limit = "often"', "not a rate limit"),
        ("[dependencies.billing]\ntransient = [200]", "from 400 to 599"),
        ("[dependencies.billing]\ntimeout = 1\n[dependencies.BILLING]\ntimeout = 2", "set twice"),
        ("[dependency.billing]\ntimeout = 1", r"Did you mean a table \[dependencies.NAME\]"),
        ("[dependencies]\ntimeout = 1", "belongs in a dependency's table"),
        ("[dependencies.billing\n", "cannot be read.*line 1"),
        pytest.param("a = " + "[" * 100_000, "cannot be read", id="nested"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="large"),
        pytest.param("[dependencies.billing]".encode("utf-16"), "not UTF-8", id="utf-16"),
    ],
)
def test_a_wrong_file_stops_start_up(config, content, words):
    path = config(content)
    with pytest.raises(ConfigError, match=words) as error:
        Dependency("billing", timeout=1)
    assert path in str(error.value)


def test_a_missing_file_or_a_misspelt_variable_stops_start_up(monkeypatch, tmp_path):
    monkeypatch.setenv("SEAWALL_BILLING__TIMEOUTS", "1")
    with pytest.raises(ConfigError, match=r"SEAWALL_BILLING__TIMEOUTS.*Did you mean 'timeout'"):
        Dependency("billing", timeout=1)
    monkeypatch.setenv("SEAWALL_CONFIG", str(tmp_path / "gone.toml"))
    with pytest.raises(ConfigError, match=r"gone\.toml"):
        Dependency("billing", timeout=1)


def test_a_nearly_matching_name_is_pointed_out(config, caplog):
    config("[dependencies.biling]\ntimeout = 9")
    assert Dependency("billing", timeout=1).timeout == 1
    assert "seawall.toml sets 'biling'" in caplog.text


@pytest.mark.parametrize(("text", "seconds"), [("0.8", 0.8), (" 10M ", 600), ("1h 30min", 5400), (".5 ms", 0.0005)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@given(st.text() | st.text("0123456789. msehd-", max_size=70))
def test_any_text_is_a_duration_or_refused_as_none(text):
    try:
        assert 0 <= parse_duration(text) < float("inf")
    except ValueError as error:
        assert "not a duration" in str(error)


def test_a_variable_with_single_underscores_stops_start_up(monkeypatch):
    monkeypatch.setenv("SEAWALL_BILLING_RETRY_ATTEMPTS", "1")
    with pytest.raises(ConfigError, match="Did you mean SEAWALL_BILLING__RETRY__ATTEMPTS"):
        Dependency("billing", timeout=1)
