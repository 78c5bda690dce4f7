"""`seawall drill` for real. Whether targets are met depends on the machine, so that is left to the benchmark."""

import ast
import json
import os
import signal
from pathlib import Path

import httpx2
import pytest

import seawall._drill
from seawall._cli.drill import command
from seawall._drill import runner, with_seawall, with_tenacity
from seawall._drill.comparison import compare
from seawall._drill.scale import Scale
from seawall._drill.scenarios import Trial
from tests.drill.made_up import run_of, storm
from tests.drill.processes import drill, servers_of, still_running
from tests.support.cli import CliRunner
from tests.support.http_server import HttpServer, reply
from tests.support.processes import free_port, wait_until

# This call time gives each request nearly 10 s.
BRIEFLY = ["--fault-for", "1", "--watch-for", "1", "--call-time", "0.2"]


def wait_for_load(process):
    while "starting" in (line := process.stderr.readline()):
        pass
    assert line.startswith("slow, tenacity: "), line


@pytest.mark.long
def test_an_outage_end_to_end(tmp_path):
    # A proxy in the environment must not take the load off loopback.
    proxied = os.environ | {"HTTP_PROXY": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "", "no_proxy": ""}
    with drill("outage", *BRIEFLY, "--json", "--html", "page.html", cwd=tmp_path, env=proxied) as process:
        output, progress = process.communicate()
    result = json.loads(output)
    assert process.returncode == (0 if result["met"] else 1)
    [trial] = result["trials"]
    assert trial["name"] == "outage"
    assert list(trial["timelines"]) == ["tenacity", "Seawall"]
    for timeline in trial["timelines"].values():
        assert any(point["load"] for point in timeline)
        assert any(point["success"] for point in timeline)
        # A request that is sent early in the outage either fails or waits for its end.
        early = [point for point in timeline if 0 <= point["at"] < 0.25]
        assert early and all(point["success"] < 1 or point["p50"] > 0.7 for point in early)
    assert "outage, Seawall: starting" in progress
    assert (tmp_path / "page.html").read_text(encoding="utf-8").count("<svg") == 3


@pytest.mark.parametrize(("stack", "attempts"), [(with_tenacity, 3), (with_seawall, 1)])
async def test_only_tenacity_repeats_what_the_layer_below_has_retried(stack, attempts):
    with HttpServer() as below:
        below.script(reply(503, headers={"X-Should-Retry": "false"}))
        gateway = httpx2.ASGITransport(stack.caller(below.url, call_timeout=30, request_timeout=60))
        async with httpx2.AsyncClient(transport=gateway) as client:
            assert (await client.get("http://gateway.test/")).status_code == 503
    assert len(below.requests) == attempts


@pytest.mark.long
def test_an_overload_end_to_end():
    comparison = runner.run_trial(Trial("overload", Scale(call_time=0.02, watch_for=1), 5))
    figures = {figure.key: figure.values for figure in comparison.figures}
    assert figures["goodput"]["unprotected"] == figures["refused"]["unprotected"] == 0
    # Work for these 3 s can begin at most one timeout of 0.2 s before them.
    assert figures["early_goodput"]["Seawall"] <= 1.1


@pytest.mark.parametrize(("attempts", "status", "verdict"), [(1, 0, "met 2 of 2"), (2, 1, "met 1 of 2")])
def test_with_no_name_slow_runs_and_the_others_are_named(monkeypatch, attempts, status, verdict):
    monkeypatch.setattr(runner, "run_trial", lambda trial, watcher: storm(attempts=lambda due: attempts))
    result = CliRunner().invoke(command, [])
    assert result.exit_code == status
    assert result.stdout.startswith("slow: ")
    assert f"Seawall {verdict} targets" in result.stdout
    assert "seawall drill outage hang flaky blip brownout quota overload" in result.stdout


def test_several_names_run_once_each_in_order(monkeypatch):
    def run_trial(trial, watcher):
        return compare(trial, [run_of(stack, trial) for stack in trial.stacks])

    monkeypatch.setattr(runner, "run_trial", run_trial)
    result = CliRunner().invoke(command, ["HANG", "overload", "hang", "--callers", "4", "--json"])
    trials = json.loads(result.stdout)["trials"]
    assert [trial["name"] for trial in trials] == ["hang", "overload 2x", "overload 5x"]
    assert {trial["scale"]["callers"] for trial in trials} == {4}


@pytest.mark.parametrize(
    ("number", "status", "under_load"),
    [(signal.SIGINT, 130, True), (signal.SIGTERM, 143, True), (signal.SIGKILL, -9, True), (signal.SIGKILL, -9, False)],
)
def test_no_server_outlives_the_drill(number, status, under_load):
    with drill() as process:
        if under_load:
            wait_for_load(process)
        servers = wait_until(lambda: len(pids := servers_of(process)) == 3 and pids, what="three servers")
        os.killpg(process.pid, number)  # as a terminal does
        _, errors = process.communicate()
    assert process.returncode == status
    assert "Traceback" not in errors
    if number != signal.SIGKILL:
        assert still_running(servers) == []
    wait_until(lambda: not still_running(servers), what="the servers to end")


def test_a_server_that_dies_ends_the_drill_with_no_result():
    with drill() as process:
        wait_for_load(process)
        servers = servers_of(process)
        os.kill(servers[0], signal.SIGKILL)
        output, errors = process.communicate()
    assert process.returncode == 2
    assert "process ended early, with status -9" in errors
    assert "targets" not in output
    assert still_running(servers) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["slwo"], "'slow', 'outage', 'hang', 'flaky', 'blip', 'brownout', 'quota', 'overload'"),
        (["--call-time", "nan"], "'nan' is not a duration"),
        (["--call-time", "2s"], "2.0 is not in the range"),
        (["--rate", "nan"], "nan is not a number"),
        (["--call-time", "50"], "not in the range"),
        (["--callers", "0"], "not in the range"),
        (["--html", "no/such/folder/page.html"], "'no/such/folder' is not a folder"),
        (["--svg", "."], "is a directory"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, cause):
    result = CliRunner().invoke(command, arguments)
    assert result.exit_code == 2
    assert cause in result.output


def test_only_the_public_api_is_used():
    imported = set()
    for path in Path(seawall._drill.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    ours = {name for name in imported if name.startswith("seawall") and not name.startswith("seawall._drill")}
    assert ours == {"seawall", "seawall.asgi", "seawall.events", "seawall._util.extras", "seawall.httpx2"}
