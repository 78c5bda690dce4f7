"""`seawall drill -- COMMAND` for real, on a small service."""

import http.server
import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from seawall._cli.drill import command
from seawall._drill.service import reaper, runner, settings
from tests.drill.processes import drill, still_running
from tests.support.cli import CliRunner
from tests.support.processes import accepts, free_port, wait_until


class Prices(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Shop:
    def __init__(self, prices):
        self.port, self.prices = free_port(), prices
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = ["--", sys.executable, str(Path(__file__).with_name("shop.py")), str(self.port), str(prices)]

    def has_ended(self):
        return not accepts(self.port)


@pytest.fixture
def shop():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Prices) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Shop(server.server_port)
        server.shutdown()


@pytest.fixture(autouse=True)
def brief_phases(monkeypatch):
    """The shop has no background traffic, and the first request of a fault shows what it does."""
    monkeypatch.setattr(runner, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(runner, "HEALTHY_SECONDS", 0.1)
    monkeypatch.setattr(settings, "BLIP_SECONDS", 0.5)
    monkeypatch.setattr(settings, "_LEAST_SCORED", 0.1)


def test_a_hang_that_takes_the_only_worker_fails_the_drill(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "HEALTHY_SECONDS", 0.5)
    monkeypatch.setattr(runner, "SETTLE_SECONDS", 1)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    routes = ["--get", f"{shop.url}/price", "--get", f"{shop.url}/"]
    output = ["--json", "--html", str(tmp_path / "page.html")]
    result = CliRunner().invoke(
        command, ["hang", "--within", "0.5", "--fault-for", "2", *routes, *output, *shop.command]
    )
    assert result.exit_code == 1, result.output
    report = json.loads(result.stdout)
    [dependency] = report["dependencies"]
    assert (dependency["name"], dependency["routes"]) == (f"localhost:{shop.prices}", ["GET /price"])
    [trial], findings = report["runs"]["bare"].values()
    assert trial["routes"]["GET /"]["served"] < 0.5 and trial["recovery"] is not None
    assert [finding["kind"] for finding in findings][:2] == ["spread", "waiting"]
    assert "4/s  GET /price" in result.stderr and "left)" in result.stderr
    assert dependency["name"] in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert shop.has_ended()


def test_a_service_that_a_fault_kills_fails_the_drill_and_is_started_again(shop):
    brief = ["blip", "outage", "--within", "0.5", "--fault-for", "1.1"]
    result = CliRunner().invoke(command, [*brief, "--get", f"{shop.url}/fragile", *shop.command])
    assert result.exit_code == 1, result.output
    assert result.stdout.count("The service ended with status 7") == 2


def test_a_timeout_adds_a_run_under_seawall_run(shop, tmp_path):
    options = ["--timeout", "5s", "--json", "--log", str(tmp_path / "log")]
    result = CliRunner().invoke(command, ["blip", *options, "--get", f"{shop.url}/fragile", *shop.command])
    report = json.loads(result.stdout)
    assert {name: len(run["trials"]) for name, run in report["runs"].items()} == {"bare": 1, "protected": 1}
    assert "seawall run said: started under it" in report["notes"]
    bare, protected = (tmp_path / "log").read_text().split("starting the service (seawall run)")
    assert "GET /fragile" in bare and "GET /fragile" in protected


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_drill(shop, number, status):
    with drill("--get", f"{shop.url}/price", *shop.command) as process:
        assert any("finding the dependencies" in line for line in process.stderr)
        os.killpg(process.pid, number)
        _, errors = process.communicate()
    assert process.returncode == status
    assert "Traceback" not in errors
    if number != signal.SIGKILL:
        assert shop.has_ended()
    wait_until(shop.has_ended, what="the service to end")


def test_daemons_that_left_the_process_group_are_ended_too(shop, tmp_path):
    pid_file = tmp_path / "pid"
    with drill("--get", f"{shop.url}/price", *shop.command, pid_file) as process:
        daemons = wait_until(lambda: pid_file.exists() and pid_file.read_text(), what="the daemons").split()
        process.kill()
    wait_until(lambda: not still_running(daemons), what="the daemons to end")


def test_a_group_that_has_ended_is_forgotten_since_its_id_may_be_given_to_another(monkeypatch):
    monkeypatch.setattr(reaper, "_signal_groups", lambda groups, number: groups - {7})
    reader, writer = os.pipe()
    os.write(writer, b"7\n8\n")
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        assert reaper._living_groups(pipe) == {8}


def refusal(*arguments):
    result = CliRunner().invoke(command, list(arguments))
    assert result.exit_code == 2, result.output
    return result.output


def test_a_route_that_fails_before_any_fault_stops_the_drill(shop):
    assert "GET /missing answered 404, not 2xx" in refusal("--get", f"{shop.url}/missing", *shop.command)
    assert shop.has_ended()


def test_a_server_that_the_drill_did_not_start_is_not_loaded(shop):
    assert "already listens" in refusal("--get", f"http://127.0.0.1:{shop.prices}/", *shop.command)


def test_a_service_without_the_hooks_is_not_loaded(shop):
    assert "hooks did not load" in refusal("--get", shop.url, "--", "env", "-u", "PYTHONPATH", *shop.command[1:])


def test_a_service_that_ends_shows_its_last_output(shop):
    output = refusal("--get", shop.url, "--", sys.executable, "-c", "exit('no' + ' settings')")
    assert "ended early, with status 1" in output and "no settings" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--get http://localhost:1/", "--get needs the command"),
        ("-- serve", "name at least one route"),
        ("flaky -- serve", "'hang', 'outage', 'blip', 'slow'"),
        ("--callers 2 -- serve", "only for the built-in drills"),
        ("--get http://localhost:1/ -- no-such-program", "no-such-program was not found"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, cause):
    assert cause in refusal(*arguments.split())
