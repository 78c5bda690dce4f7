import asyncio
import base64
import io
import re

import pytest
from rich.console import Console

import seawall
from seawall._cli import top
from seawall._cli._top_view import screen
from seawall._metrics import catalogue as m
from seawall._metrics.recent import Fleet, Recent, Window
from seawall._metrics.scrape import Histogram, Samples, ScrapeFailed, ScrapeTarget
from seawall.durable import Saga
from tests.metrics.support import call, page, scrape
from tests.support.cli import CliRunner
from tests.support.http_server import HttpServer, drip, hang, reply
from tests.support.processes import free_port, wait_until


def shown(*samples, width=200, height=None):
    console = Console(file=io.StringIO(), width=width)
    console.print(screen(Recent(Samples.combined(samples), [], len(samples)), "heading", width, height))
    return console.file.getvalue()


def row(text, name):
    [line] = [line for line in text.splitlines() if line.startswith(f"{name} ")]
    return re.split(r"\s{2,}", line.strip())[1:]


def over_ten_seconds(metrics, work):
    window = Window(ScrapeTarget("127.0.0.1:1"), 10)
    window.add(0, scrape(metrics))
    work()
    window.add(10, scrape(metrics))
    return window.samples


def test_a_row_covers_only_the_window(metrics, name, seawall_clock, seawall_faults):
    billing = seawall.Dependency(name, timeout=1, retry=seawall.Retry(attempts=2, base=0.001))
    for _ in range(50):
        call(billing)

    def work():
        for error in (None, None, None, ConnectionError, KeyError):
            call(billing, error, fallback=seawall.Fallback(default=0))

    text = shown(over_ten_seconds(metrics, work))
    assert row(text, name) == ["0.5", "75.0%", "1.20", "1 ms", "0/100", "closed", "20.0%"]


def test_trouble_is_said_in_words_and_comes_first(metrics, name, seawall_clock, seawall_faults):
    quick = seawall.Breaker(trip=seawall.Consecutive(1))
    fine, broken, forced, slow = (seawall.Dependency(f"{name}-{n}", timeout=5, breaker=quick) for n in "abcd")
    watched = seawall.Dependency(f"{name}-e", timeout=1, observe_only=True)
    seawall.override(forced.name, "open", lasting=601, reason="restore")
    seawall_faults(slow, then="hang")

    def work():
        for dependency, error in ((fine, None), (broken, ConnectionError), (forced, None), (watched, ConnectionError)):
            call(dependency, error)
        with seawall.deadline(1):
            call(slow)

    text = shown(over_ten_seconds(metrics, work))
    assert [row(text, each.name)[5] for each in (fine, broken, forced)] == ["closed", "open", "forced open"]
    assert text.index(broken.name) < text.index(fine.name)
    assert f"{forced.name}: the override 'open' has 10 min left" in text
    assert f"{forced.name}: refused: circuit open 0.1/s" in text
    assert f"{slow.name}: the breaker for short deadlines is open" in text
    assert f"{watched.name}: observing only; it would retry 0.1/s" in text


@pytest.mark.waits
def test_waiting_throttling_and_an_open_endpoint_are_told(metrics, name, seawall_clock):
    away, weak = (seawall.Dependency(f"{name}-{n}", timeout=1, retry=None) for n in "ab")
    for _ in range(3):
        call(away, ConnectionError)
        call(weak, TimeoutError)
    seawall_clock.sleep(0.01)
    weak.call(int, idempotent=True, thread=False)
    waiter = seawall_clock.spawn(call, away)
    seawall_clock.sleep(0.1)
    text = shown(over_ten_seconds(metrics, int))
    assert f"{away.name}: 1 wait for it to recover" in text and "wait for a slot" not in text
    assert f"{weak.name}: the breaker is open for 1 of its endpoints or hosts" in text
    seawall_clock.sleep(0.5)
    waiter(), call(weak)
    samples = scrape(metrics)
    assert samples.get(m.WAITS, away.name, "recovery") == 1
    assert 0.2 <= samples.get(m.WAIT_TIME, away.name, "recovery") <= 0.5
    assert f"{weak.name}: throttled to " in shown(samples)


def replica(state):
    return Samples.parse(f"""
seawall_breaker_state{{dependency="billing",breaker="main",state="{state}"}} 1
seawall_bulkhead_in_flight{{dependency="billing"}} 2
seawall_bulkhead_limit{{dependency="billing"}} 100
seawall_backlog{{store="shop",subscription="shipping"}} 1200
seawall_backlog_age_seconds{{store="shop",subscription="shipping"}} 420
seawall_dead_letters{{store="shop",subscription="shipping"}} 3
seawall_stuck_sagas{{store="shop",saga="checkout"}} 1
seawall_store_up{{store="shop"}} 0
""")


def test_replicas_add_up_but_their_one_backlog_does_not():
    text = shown(replica("open"), replica("closed"))
    assert row(text, "billing")[4:6] == ["4/200", "open 1/2"]
    assert row(text, "shipping") == ["1,200", "7 min", "3"]
    assert "checkout: 1 stuck saga" in text and "the backlog is not current" in text


async def test_sagas_that_wait_for_a_dependency_are_shown_as_waiting(metrics, store):
    def charge(context):
        raise seawall.CircuitOpen("open", dependency="billing", retry_after=600)

    checkout = Saga("checkout").step("charge", charge, undo=None)
    store.migrate()
    store.register(checkout)
    with store.engine.begin() as tx:
        for _ in range(3):
            store.start(tx, checkout, {})
    worker = asyncio.create_task(store.worker().run())
    await asyncio.to_thread(wait_until, lambda: scrape(metrics).get(m.SAGA_STEPS, "checkout", "postponed") == 3)
    worker.cancel()
    await asyncio.wait([worker])
    seawall.prometheus.instrument(store)
    wait_until(lambda: scrape(metrics).get(m.STORE_UP, "shop"))
    now = scrape(metrics)
    assert now.get(m.BACKLOG, "shop", "saga:checkout") == 0 and now.get(m.UNFINISHED_SAGAS_AGE, "shop", "checkout") > 0
    assert row(shown(now), "saga:checkout")[0] == "3"


def test_a_row_fits_in_80_columns():
    samples = Samples.parse("""
seawall_breaker_state{dependency="recommendations",breaker="main",state="open"} 1
seawall_override_left_seconds{dependency="recommendations",action="open"} 60
""")
    assert re.search(r"^recommendations .* forced open +-$", shown(samples, width=80), re.MULTILINE)


def test_the_backlog_stays_on_the_screen_under_many_dependencies():
    line = 'seawall_breaker_state{{dependency="api-{}",breaker="main",state="closed"}} 1\n'
    many = Samples.parse("".join(map(line.format, range(50))))
    text = shown(many, replica("open"), height=24)
    assert 20 <= len(text.splitlines()) <= 24 and "and 38 more" in text
    assert row(text, "billing")[5] == "open" and row(text, "shipping")[2] == "3" and "1 stuck saga" in text
    assert row(shown(many), "api-49")


def test_a_restart_gives_no_negative_rate():
    window = Window(ScrapeTarget("127.0.0.1:1"), 10)
    for now, count in enumerate((100, 110, 3, 8)):
        window.add(now, Samples.parse(f'seawall_calls_total{{dependency="billing",outcome="success"}} {count}\n'))
    assert window.samples.total(m.CALLS, "billing") == 5


def test_a_name_stays_text():
    text = shown(Samples.parse('seawall_breaker_state{dependency="[red]\x1b[2J",breaker="main",state="open"} 1\n'))
    assert r"[red]\x1b[2J" in text and "\x1b" not in text


def test_quantiles_are_interpolated_and_stop_at_the_last_bound():
    histogram = Histogram([(0.1, 50), (0.2, 90), (float("inf"), 100)])
    assert [histogram.quantile(share) for share in (0.25, 0.7, 0.99)] == pytest.approx([0.05, 0.15, 0.2])
    assert Histogram([]).quantile(0.99) is None


def test_it_prints_once_when_piped_and_names_a_page_that_is_down(metrics, name):
    billing, down = seawall.Dependency(name, timeout=1), f"127.0.0.1:{free_port()}"
    before = page(metrics).encode()
    call(billing)
    with HttpServer() as server:
        server.script(reply(body=before), reply(body=page(metrics).encode()))
        secret = server.url.replace("//", "//ann:s3cret@")
        result = CliRunner(env={"COLUMNS": "200"}).invoke(top.command, [secret, secret, down, "--interval=0.01"])
    assert result.exit_code == 0 and row(result.output, name)[1] == "100%"
    assert f"{down}/metrics cannot be reached" in result.output and "1 of 2 pages" in result.output
    assert server.header("Authorization") == [f"Basic {base64.b64encode(b'ann:s3cret').decode()}"] * 2
    assert "s3cret" not in result.output


def test_a_page_that_hangs_does_not_hold_up_the_others():
    with HttpServer() as slow, HttpServer() as quick:
        slow.script(hang)
        quick.script(reply(body=b"seawall_worker_errors_total 0\n"))
        fleet = Fleet([ScrapeTarget(slow.url), ScrapeTarget(quick.url)], 10)
        recent = wait_until(lambda: (recent := fleet.refresh(0.1)).answering and recent)
        assert len(recent.troubles) == 1 and str(slow.port) in recent.troubles[0]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (reply(404), "answered 404"),
        (reply(body=b"<html>"), "has no Seawall metrics"),
        (reply(body=b"seawall_calls_total{"), "cannot be read"),
        # Older parsers read this number as infinity, which is skipped.
        (reply(body=b"seawall_worker_errors_total " + b"9" * 400), "cannot be read|has no Seawall metrics"),
        (drip(b"\x1b[2J\r\n\r\n"), r"BadStatusLine: \\x1b"),
        (reply(body=b"\xff\xfe"), "cannot be read"),
        (reply(body=b"#" * 2000), "larger than"),
        (drip(b"HTTP/1.1 200 OK\r\nContent-Length: 900\r\n\r\n"), "took more than|timed out"),
    ],
)
def test_a_bad_page_is_named(step, message, monkeypatch):
    monkeypatch.setattr("seawall._metrics.scrape._LARGEST_PAGE", 1000)
    monkeypatch.setattr("seawall._metrics.scrape.SCRAPE_TIMEOUT", 0.3 if "took" in message else 30)
    with HttpServer() as server, pytest.raises(ScrapeFailed, match=message):
        server.script(step)
        ScrapeTarget(server.url).scrape()


@pytest.mark.parametrize(
    "arguments", [["file:///nowhere"], ["http://"], ["127.0.0.1:x"], ["127.0.0.1:1", "--window=0"]]
)
def test_wrong_arguments_end_with_one_line(arguments):
    result = CliRunner().invoke(top.command, arguments)
    assert result.exit_code == 2 and len(result.output.splitlines()) == 1
